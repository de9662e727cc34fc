"""AR filter, GMMs, back ends, calibration, the detector and its file format."""
