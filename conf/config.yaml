defaults:
  - _self_
  - data: demo
  - frontend: lp_mfcc
  - backend: gmm
  - gradient: default
  - channel: clean
  - augment: none
  - trainer: auto
  - logger: tensorboard
  - callbacks: none
  - experiment: pohjalainen2013
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Experiments interpolate `ar`, `gmm`, `frontend` and `backend` into their branches.
ar:
  r: 8 # filter order; 0 turns the filter off
  s: 4 # frames between taps
  learnable: false

gmm:
  kind: gmm
  components: 64 # per class and branch
  iterations: 20
  variance_floor: 1e-3 # a fraction of the data's variance
  relevance: null # a number trains one root GMM and MAP-adapts it to each class
  schedule: subsampled # or plain: all frames in every iteration
  tolerance: null # on the mean log-likelihood; null is 0.001 if subsampled, else 0

detector:
  sample_rate: null # 16000 if every recording and the channel allow it, else 8000
  lowest_sample_rate: null # of the audio that it accepts; null is sample_rate
  fusion: sum # or learned
  speech_only: false
  vad: # voice activity detection, for speech_only and for detection; see docs/speech.md
    onset_threshold: 0.5
    offset_threshold: 0.15
    min_speech_frames: 6
    pause_frames: 10
    lead_frames: 2
    level_frames: 20
    gain_rise_db: 5
    gain_fall_db: 10
    warm_up_frames: 8
    silence_db: 50
    peak_decay_db: 0.3
    tonal_similarity: 0.18
    tonal_frames: 16
    tonal_onset_threshold: 0.95
    adapt_to_noise: false
    noise_range_db: 16
    noise_frames: 48
    noise_onset_threshold: 0.04
    noise_offset_threshold: 0.02
    scream_range_db: 15
    scream_frames: 4
    scream_delay_frames: 16
    scream_threshold: 0.7
    trim_db: 32

teacher: null # what a distilled back end imitates; see experiment=distilled
task: binary # or multiclass: every label is a class
plugins: [] # modules or .py files that register front ends and back ends
model: null # evaluate this model instead of training one
folds: speaker # or a number, corpus, holdout, given
fold_seed: null # assigns speakers to a number of folds, or to holdout; null is seed
train_corpus: null # the name of one manifest: train on it alone, and test on all
calibration_folds: 2 # or corpus
false_alarms: null # the rate on held-out speech that sets the threshold; null sets it to 0
corpus_weights: null # one per manifest; null weights them equally, whatever their sizes
copy_weight: 1 # of an augmented copy, relative to its original; EM ignores both weights
speaker_adaptation: false
shuffle_labels: false # a control: the EER should be near 50%
seed: 0

# These change where and how fast a run goes, not its results.
output_dir: null # null is a directory in outputs/ that is named after the command line
log_dir: null # set by the run, for loggers and callbacks to interpolate
overwrite: false
checkpoint_seconds: 10
batch_frames: 262144
memory_gb: null # for filtered frames; null is 1 on a CPU, and 20% of a GPU's free memory
kernel: auto # the E-step on a GPU: auto, torch, triton or triton_float16

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}/jobs/.hydra
    subdir: .
  help:
    template: |
      Give any key below as key=value, choose from a group with group=name,
      and sweep with -m key=a,b,c.

      == Options ==
      $FLAGS_HELP
      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG
