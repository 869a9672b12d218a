from pathlib import Path

import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageFont

FILES = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "Rec": "PP-OCRv6_rec_small.onnx",
}
LINES = ("The quick brown fox", "jumps over 13 lazy dogs")


def test_it_reads_a_page(on_both):
    """The recogniser takes its alphabet from the file's metadata."""
    page = Image.new("RGB", (420, 150), "white")
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((20, 20 + 60 * row), line, "black", ImageFont.load_default(28))
    folder = Path(rapidocr.__file__).parent / "models"
    settings = {f"{stage}.model_path": str(folder / name) for stage, name in FILES.items()}
    settings["Det.limit_side_len"] = 160

    got, want = on_both(lambda: rapidocr.RapidOCR(params=settings)(np.array(page)), *FILES.values())
    assert got.txts == want.txts == LINES
    np.testing.assert_allclose(got.boxes, want.boxes, atol=1)
    np.testing.assert_allclose(got.scores, want.scores, atol=1e-3)
