site_name: greenprof
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: info
nav:
  - index.md
  - start.md
  - Guides:
      - guides/training.md
      - guides/waiting.md
      - guides/memory.md
      - guides/inference.md
      - guides/generation.md
      - guides/serving.md
      - guides/energy.md
      - guides/sharing.md
  - Reference:
      - Python and magics: reference.md
      - command-line.md
      - hardware.md
      - suites.md
      - file-format.md
      - security.md
  - Methods:
      - methods.md
      - performance.md
  - For contributors:
      - architecture.md
