"""Published ONNX files, and the table in docs/published.md of how they run.

The steps are commands, which need `benchmarks/` on `PYTHONPATH`. `make published` runs them in this order.

    python -m published.exporters.TOOL FOLDER    writes the files that only an exporter can supply
    python -m published.fetch FOLDER             downloads the other files, and writes every model's feeds
    python -m published.run FOLDER               compares each model with ONNX Runtime, and needs no network
"""
