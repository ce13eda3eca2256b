# The checks of `make check`, with the same tools, so that a hook and CI cannot disagree. `make hooks` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(greenprof/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: import-linter
        name: lint-imports
        entry: lint-imports
        language: system
        files: ^(greenprof/.*\.py|pyproject\.toml)$
        pass_filenames: false
