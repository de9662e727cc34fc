"""The `anger` commands behind the results of `experiment=pohjalainen2013`, by part."""

_SWEEP = "evaluate -m {emodb} seed=0,1,2"


def _list_variant_commands(name: str, channel: str) -> list[str]:
    """Sweep the paper's six variants, and compare them."""
    sweep, plain, ar = f"{_SWEEP} {channel} frontend=mfcc,lp_mfcc", f"{name}-plain", f"{name}-ar"
    return [
        f"{sweep} ar.r=0 gmm.components=16 output_dir={plain}",
        f"{sweep} gmm.components=16,64 output_dir={ar}",
        f"compare {plain} {plain} -a frontend=mfcc -b frontend=lp_mfcc",
        f"compare {ar} {ar} -a frontend=mfcc -b frontend=lp_mfcc",
        f"compare {plain} {ar} -b gmm.components=16",
        f"compare {ar} {ar} -a gmm.components=16 -b gmm.components=64",
    ]


PARTS = {
    "poster": _list_variant_commands("clean", "channel=clean"),
    "poster-noise": _list_variant_commands("grid", "{grid}"),
    "snr": [
        "evaluate -m {emodb} {grid} channel.snr_definition=whole,active,band,segmental "
        "output_dir=snr",
        *(
            f"compare snr snr -a channel.snr_definition=whole -b channel.snr_definition={name}"
            for name in ("active", "band", "segmental")
        ),
    ],
    "r-and-s": [
        f"{_SWEEP} ar.r=4,8,12 ar.s=1,2,4,6 output_dir=r-and-s",
        f"{_SWEEP} ar.r=0 output_dir=unfiltered",
        "compare r-and-s unfiltered -a ar.r=8 -a ar.s=4",
    ],
    "learnable": [
        "evaluate -m {emodb} {grid} augment=loud folds=5 ar.learnable=false,true "
        "gradient.gmms=false,true output_dir=learnable-grid",
        *(
            "compare learnable-grid learnable-grid -a ar.learnable=false -a gradient.gmms=false "
            f"-b ar.learnable={taps} -b gradient.gmms={gmms}"
            for taps, gmms in (("true", "false"), ("false", "true"), ("true", "true"))
        ),
        "evaluate -m {emodb} augment=loud folds=5 ar.learnable=false,true "
        "output_dir=learnable-clean",
        "compare learnable-clean learnable-clean -a ar.learnable=false -b ar.learnable=true",
    ],
}
