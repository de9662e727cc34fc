# @package _global_
# Pohjalainen and Alku 2013: LP-MFCCs, AR(8) at every fourth frame, 64 Gaussians per class.
name: pohjalainen2013

detector:
  branches:
    cepstra:
      frontend: ${frontend}
      ar: ${ar}
      backend: ${backend}
