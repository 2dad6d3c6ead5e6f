# The project's own linters, in the versions that requirements-dev.txt pins.
repos:
  - repo: local
    hooks:
      - id: lint-quick
        name: clang-format, ruff, mypy and the reference pages
        entry: make lint-quick
        language: system
        pass_filenames: false
        types_or: [c++, c, cuda, python, pyi]
