site_name: s3stream
site_description: Train PyTorch models on images where they lie in S3.
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be loaded from a third party.
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: index.md
  - Using it:
      - Installing: installing.md
      - Moving from ImageFolder: imagefolder.md
      - Guide: guide.md
      - Indexing: indexing.md
      - Archives: archives.md
      - Labels: labels.md
      - Detection: detection.md
      - Cache: cache.md
      - Loading: loading.md
      - Work on the GPU: gpu.md
      - Augmentation on the GPU: augmentation.md
      - Connecting: connecting.md
      - Google Cloud, Azure and Hugging Face: clouds.md
      - Finding the bottleneck: tuning.md
      - Troubleshooting: troubleshooting.md
  - Jobs:
      - Trainers: trainers.md
      - Images with captions: captions.md
      - Inference over a bucket: inference.md
      - Imbalanced and growing data: imbalance.md
  - Choosing it:
      - Comparison: comparison.md
      - Benchmarks: benchmarks.md
  - Reference:
      - API: api.md
      - Index format: index-format.md
      - Cache format: cache-format.md
      - Architecture: architecture.md
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warnings: false
            filters: ["!^_"]
