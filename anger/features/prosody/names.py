"""The names and the order of the features, in the four sets of the paper's Table 4."""


def _list_dispersion_names(contour: str) -> tuple[str, ...]:
    quantiles = (f"{contour} quantile {number}" for number in range(1, 6))
    return (f"{contour} range", f"{contour} std", *quantiles)


def _list_contour_names(contour: str) -> tuple[str, ...]:
    return (
        *(f"{contour} {statistic}" for statistic in ("minimum", "maximum", "mean", "slope")),
        *_list_dispersion_names(contour),
        *(f"mean {difference} {contour}" for difference in ("delta", "delta-delta")),
        *(f"relative position of {contour} {extreme}" for extreme in ("minimum", "maximum")),
        *(f"fraction {contour} {direction}" for direction in ("rise", "static", "fall")),
    )


_NAMES_BY_SET = {
    "voice": (
        *(
            f"F{number} {statistic}"
            for number in range(1, 5)
            for statistic in ("mean", "std", "bandwidth median")
        ),
        "open quotient",
        "glottal opening",
        "amplitude of voicing",
        "rate of closure",
        "skewness",
        "completeness of closure",
        "logANAQ",
        "jitter",
        "shimmer",
    ),
    "intensity": _list_contour_names("intensity"),
    "duration": (
        "silence duration",
        "silence mean duration",
        "syllable mean duration",
        "fraction voiced",
    ),
    "f0": (*_list_contour_names("F0"), *_list_dispersion_names("detrended F0")),
}
FEATURE_NAMES = tuple(name for names in _NAMES_BY_SET.values() for name in names)
FEATURE_SETS = {
    key: [FEATURE_NAMES.index(name) for name in names] for key, names in _NAMES_BY_SET.items()
}
