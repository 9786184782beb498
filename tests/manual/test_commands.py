"""Every command and Python block of the manual runs, at a tiny size, in a folder with the data that the pages name."""

import os
import re
import shutil
import sys
from functools import partial

import pytest
from data_sets import write_squares
from measuring.raw_data import pan, write_video
from pages import PAGES, blocks, shrunk, shrunk_python, untaught_commands
from support import train

import untaught
from untaught.core.contract.registry import load_method
from untaught.data_pipeline.sources.synthetic import generate_images
from untaught.launch.cli import main
from untaught.launch.commands.curate.settings import STOCK_ENCODER

pytestmark = pytest.mark.slow
STOCK_MODELS = {"resnet18.a1_in1k": "resnet18.a1_in1k", "vit_small_patch14_dinov2": "vit_small_patch14_dinov2.lvd142m"}
# Python blocks that a page tells its reader to save, by the class that they define.
SAVED_AS = {"TensorBoard": "board.py", "SimSiam": "simsiam.py", "Contrastive": "contrastive.py"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for seed, (name, count) in enumerate({"images": 100, "train": 40, "test": 20}.items()):
        generate_images(folder / name, count, (16, 16), seed)
    write_squares(folder / "VOC2007")
    generate_images(folder / "scenes", 2, (448, 672))
    (folder / "videos").mkdir()
    write_video(folder / "videos/a.mp4", pan(30))
    (folder / "pairs.csv").write_text("a,b\n" + "".join(f"{n}.jpg,{n + 10}.jpg\n" for n in range(90)))
    rankings = "".join(f"{n}.jpg,{n + 10 * gap}.jpg,{3 - gap}\n" for n in range(70) for gap in (1, 2, 3))
    (folder / "rankings.csv").write_text("query,item,relevance\n" + rankings)
    files = sorted(folder.glob("images/*/*.jpg"))
    tiles = [f"{file.relative_to(folder)},{file.parent.name},s{n % 10},{20 + n / 2}\n" for n, file in enumerate(files)]
    (folder / "tiles.csv").write_text("path,label,slide,age\n" + "".join(tiles))
    shutil.copy(next(folder.glob("test/*/*.jpg")), folder / "query.jpg")
    train(folder / "images", folder / "runs/a", max_steps=2, batch_size=8)
    return folder


@pytest.fixture
def workspace(data, tmp_path, monkeypatch):
    folder = tmp_path / "work"
    shutil.copytree(data, folder)
    monkeypatch.chdir(folder)
    return folder


def require_stock_models(text):
    from huggingface_hub import hf_hub_download

    if re.search(r'--methods?[ =][\w,]*\badapt\b|method="adapt"', text):
        text += load_method("adapt").recipe.init  # It starts from these weights without their being named.
    if "untaught curate" in text:
        text += STOCK_ENCODER
    for name, repository in STOCK_MODELS.items():
        if name in text:
            try:
                hf_hub_download(f"timm/{repository}", "model.safetensors")
            except OSError as error:
                pytest.skip(f"{name} cannot be downloaded: {error}")


def exit_status(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["untaught", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code or 0


def untracked(verb, *arguments, set=None, **options):
    """MLflow takes seconds to start, and has tests of its own."""
    return verb(*arguments, set={**(set or {}), "tracking": "none"}, **options)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "tutorial.md"])
def test_the_page_runs(page, workspace, monkeypatch, capsys):
    require_stock_models("".join(text for _, text in blocks(page)))
    for verb in ("pretrain", "evaluate"):
        monkeypatch.setattr(untaught, verb, partial(untracked, getattr(untaught, verb)))
    variables = {"__name__": "__main__"}
    for number, (language, text) in enumerate(blocks(page)):
        if language == "sh":
            for arguments in untaught_commands(text):
                assert exit_status([*arguments, "--help"], monkeypatch) == 0, arguments
                capsys.readouterr()
                assert exit_status(shrunk(arguments), monkeypatch) == 0, arguments
        elif language == "python":
            names = [file for name, file in SAVED_AS.items() if f"class {name}(" in text]
            file = workspace / (names[0] if names else f"block_{number}.py")
            file.write_text(shrunk_python(text))
            exec(compile(file.read_text(), file, "exec"), variables)


def test_a_wrong_command_would_be_noticed(workspace, monkeypatch):
    script = "srun untaught pretrain images --wrokers 8\nuntaught pretrain images --set method.heat=1 --out runs/b"
    misspelt, unknown_setting = untaught_commands(script)
    assert exit_status([*misspelt, "--help"], monkeypatch) == 2
    assert exit_status(shrunk(unknown_setting), monkeypatch) == 2


def test_the_tutorial_runs_as_a_notebook(workspace):
    import jupytext
    from nbclient import NotebookClient

    text = PAGES["tutorial.md"].read_text()
    require_stock_models(text)
    notebook = jupytext.reads(shrunk_python(text), "md")
    # The kernel is this environment's Python, whatever else is installed under the name `python3`.
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    NotebookClient(notebook, kernel_name="python3", timeout=300).execute(env=environment)

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert len(cells) == text.count("```python")
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert max(len(cell.outputs) for cell in cells) < 12  # progress updates in place
    assert any(re.search(r"points: (better|worse|can't tell)", output.get("text", "")) for output in outputs)
    assert (workspace / "tutorial.onnx").exists()
