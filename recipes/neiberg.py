"""The `anger` commands behind the results of Neiberg and Elenius's two systems, by part."""


def _list_commands(corpus: str) -> list[str]:
    """Run both systems and compare them. The jobs' reports hold the paper's Tables 2 to 5."""
    sweep = f"evaluate -m {{{corpus}}} channel=telephone"
    lda, gmm = f"{corpus}-lda", f"{corpus}-gmm"
    unadapted_a, unadapted_b = "-a speaker_adaptation=false", "-b speaker_adaptation=false"
    compare_features = f"compare {lda} {lda} {unadapted_a} {unadapted_b}"
    return [
        f"{sweep} experiment=neiberg2008_lda speaker_adaptation=false,true output_dir={lda}",
        f"{sweep} experiment=neiberg2008_gmm output_dir={gmm}",
        f"compare {lda} {gmm} {unadapted_a}",
        f"compare {gmm} {gmm} --branch-a high_bank --branch-b low_bank",
        f"compare {gmm} {gmm} --branch-a low_bank",
        f"{compare_features} --branch-a intensity --branch-b voice",
        f"{compare_features} --branch-a voice",
        # Speaker adaptation does not score its reference utterances.
        f"compare {lda} {lda} {unadapted_a} -b speaker_adaptation=true --common",
    ]


PARTS = {
    "neiberg-emodb": _list_commands("emodb"),
    "neiberg-cremad": _list_commands("cremad"),
    "shuffled": [
        "evaluate -m {emodb} channel=telephone shuffle_labels=true folds=3 seed=0,1,2 "
        "experiment=pohjalainen2013,neiberg2008_gmm,neiberg2008_lda output_dir=shuffled"
    ],
}
