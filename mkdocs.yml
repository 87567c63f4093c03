site_name: core-quant
site_description: Quantized neural networks for PyTorch. What you train is what the hardware computes.
use_directory_urls: false  # so that site/index.html opens from disk
exclude_docs: /_site/
watch: [core, plugins]

theme:
  name: material
  font: false  # the default fonts come from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

nav:
  - Quick start: index.md
  - Concepts: concepts.md
  - Coming from Brevitas: from-brevitas.md
  - Starting from a float model:
      - Quantizing a float model: quantize.md
      - Post-training quantization: ptq.md
      - Language models: language-models.md
      - Tracing: tracing.md
  - Building and training:
      - Layers: layers.md
      - Choosing quantizers: choosing-quantizers.md
      - Quantizers: quantizers.md
      - Minifloats, groups and accumulators: formats.md
      - Training: training.md
      - Trainer and Lightning: trainers.md
      - Learned bit widths: learned-bits.md
      - Checkpoints: checkpoints.md
  - Exporting:
      - Check, export, verify: export.md
      - Command line: command-line.md
      - Inspecting a model: inspecting.md
      - Debugging a file: debugging.md
      - Known issues: known-issues.md
  - Targets:
      - Layers and formats by target: layers-by-target.md
      - standard: targets/standard.md
      - int8: targets/int8.md
      - tflite and tflite_micro: targets/tflite.md
      - finn: targets/finn.md
      - qonnx: targets/qonnx.md
      - hls4ml: targets/hls4ml.md
      - dpuv1 and dpuv2: targets/dpu.md
      - Writing a target: writing-a-target.md
  - API reference:
      - core: api/core.md
      - core.nn: api/nn.md
      - core.quant: api/quant.md
      - core.ptq: api/ptq.md
      - core.function: api/function.md
      - core.graph: api/graph.md
      - core.backend and core.testing: api/backend.md
      - The plugins: api/plugins.md
  - The project:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Tests and compatibility: development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks:
  - docs/_site/checkout_links.py
  - docs/_site/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_site/reference.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: public
            heading_level: 2
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            preload_modules: [core, core_plugin_pyxir]  # whose names other packages repeat
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
