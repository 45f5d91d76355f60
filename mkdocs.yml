site_name: Meshpass
site_dir: build/site
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
theme: readthedocs
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
nav:
  - index.md
  - Using:
      - your-own-loop.md
      - training.md
      - strategies.md
      - moving-over.md
      - shapes.md
      - dynamic-python.md
      - python-state.md
      - weights.md
      - checkpoints.md
      - clusters.md
      - gpus.md
  - Tools: [explain.md, verify.md, profiling.md]
  - Bundled plugins:
      - plugins/amp.md
      - plugins/float8.md
      - plugins/sharding.md
      - plugins/recompute.md
      - plugins/pipeline.md
      - plugins/mpu.md
      - plugins/expert.md
      - plugins/inductor.md
      - plugins/context.md
      - plugins/unpad.md
      - plugins/fusion.md
      - plugins/planner.md
      - plugins/reshard.md
      - plugins/overlap.md
      - plugins/cpu.md
      - plugins/cuda.md
      - plugins/offload.md
      - plugins/ema.md
      - plugins/transformers.md
      - plugins/lightning.md
  - Extending:
      - writing-a-plugin.md
      - plugins.md
      - passes.md
      - ops.md
      - regions.md
      - kernels.md
      - code-back-ends.md
      - planning.md
      - architecture.md
  - Reference: [strategy-keys.md, api.md, glossary.md, performance.md, testing.md, changelog.md, contributing.md]
