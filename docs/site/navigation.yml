# The site's sidebar. Every page must be here.
root: README
subtrees:
  - caption: Start
    entries:
      - file: docs/tutorial
      - file: docs/choosing-a-chip
      - file: docs/glossary
      - file: docs/aihwkit
      - file: docs/analogvnn
  - caption: How to
    entries:
      - file: docs/hardware
      - file: docs/pretrained
      - file: docs/training
      - file: docs/recipes
      - file: docs/sweeps
      - file: docs/editing
      - file: docs/rules
      - file: docs/analysis
      - file: docs/workflows
      - file: docs/remote
      - file: docs/machines
  - caption: Physics
    entries:
      - file: docs/effects
      - file: docs/signal-chain
      - file: docs/crossbar
      - file: docs/circuits
      - file: docs/on-chip
      - file: docs/photonics
      - file: docs/cost
      - file: docs/validation
  - caption: Reference
    entries:
      - file: docs/reference/README
        entries:
          - file: docs/reference/networks
          - file: docs/reference/sites
          - file: docs/reference/effects
          - file: docs/reference/rules
          - file: docs/reference/chips
          - file: docs/reference/pulsed
          - file: docs/reference/operating
          - file: docs/reference/cost
          - file: docs/reference/analysis
          - file: docs/reference/experiment
          - file: docs/reference/remote
          - file: docs/reference/own-chips
          - file: docs/reference/own-effects
      - file: docs/reference/commands
      - file: docs/recording
      - file: docs/graphs
      - file: docs/kernels
      - file: docs/speed
  - caption: Contributing
    entries:
      - file: CONTRIBUTING
      - file: docs/architecture
