# The peers. benchmarks/README.md says how to use this file.
name: banditstream-peers
channels:
  - conda-forge
dependencies:
  - python=3.14
  - scikit-sparse=0.5 # CHOLMOD; with an older one, bayesianbandits falls back to SuperLU
  - pip
  - pip:
      - bayesianbandits==1.5.0
      - quixstreams==3.28.2
      - vowpalwabbit==9.11.9
