import io
import json
import threading

import numpy as np
import pytest
import torch
from helpers import same_weights
from PIL import Image
from vision_helpers import COLOURS, convnet, image_model, picture, processor, save_image_model, write_folder

import tutee
from tutee import TuteeError, cli
from tutee.data import images as decoding
from tutee.data.images import Images, Picture, readable
from tutee.data.read import Reader
from tutee.models.pixels import Look, scaled_to
from tutee.objectives.soft_targets import SoftTargets
from tutee.tasks import slices
from tutee.workflows import defaults, teaching

QUICK = {"steps": 12, "batch_size": 16, "control": False, "quiet": True}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("photos"), 20)


def read(given):
    return Reader(set()).read(given, "data")


def test_a_resnet_teaches_its_cut_from_class_folders_and_a_flat_folder(image_teacher, photos, tmp_path, capsys):
    flat = write_folder(tmp_path / "flat", 5, seed=1, flat=True)
    given = {"data": photos, "unlabelled": flat, "student_layers": 3, "student_width": 32, "views": 3}
    report = tutee.distill(image_teacher, out="out", **given, **QUICK | {"steps": 40, "control": True}).report
    assert (report["task"], report["classes"]) == ("image-classification", list(COLOURS))
    assert report["models"]["student"]["score"] >= 0.9
    assert report["teacher_views_computed"] == 2 * report["rows"]["train"]
    again = tutee.train("out/run.yaml", out="again", steps=1, seed=5, control=False).report
    assert again["teacher_rows_computed"] == again["teacher_views_computed"] == 0

    from transformers import pipeline

    cli.cli(["predict", "out", "--data", str(flat)], standalone_mode=False)
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["file"] for line in lines] == sorted(map(str, flat.iterdir()))
    for line in lines[:3]:
        best = pipeline("image-classification", "out")(line["file"])[0]
        assert (best["label"], best["score"]) == (line["label"], pytest.approx(line["confidence"], abs=1e-4))


def test_each_stored_target_is_the_teachers_answer_to_the_view_that_the_student_sees(
    image_teacher, photos, monkeypatch
):
    from transformers import AutoModelForImageClassification

    seen, forward = [], SoftTargets.forward

    def noting(self, batch):
        seen.append((batch.inputs, batch.rows, self.targets.teacher_logits[batch.answers]))
        return forward(self, batch)

    monkeypatch.setattr(SoftTargets, "forward", noting)
    tutee.distill(image_teacher, data=photos, student_layers=2, views=4, flip=True, teacher_precision="fp32", **QUICK)
    pixels, rows, targets = (np.concatenate(parts) for parts in zip(*seen, strict=True))
    expected = AutoModelForImageClassification.from_pretrained(image_teacher)(torch.from_numpy(pixels)).logits
    assert np.allclose(targets, expected.detach(), atol=1e-4)
    assert set(rows // 60) == {0, 1, 2, 3}
    assert len(np.unique(pixels, axis=0)) == len(set(rows))


def test_each_model_gets_its_own_size_and_normalisation_of_one_view():
    ramp = np.zeros((60, 80, 3), np.uint8)
    ramp[..., 0], ramp[..., 1] = np.arange(80) * 3, np.arange(60)[:, None] * 4
    image = Image.fromarray(ramp)
    views, shown = Images(np.repeat(read([image]).content.pictures, 6), np.arange(6), flip=True), []
    for family, side in (("resnet", 32), ("vit", 16)):
        own = processor(family)
        look = Look(lambda image, own=own: own(image, return_tensors="pt").pixel_values[0], 3, own.resample)
        batch = look.batch(views, torch.device("cpu"), {})
        assert batch.shape == (6, 3, side, side)
        assert torch.allclose(batch[0], own(image, return_tensors="pt").pixel_values[0], atol=1e-5)
        plain = batch[1:] * torch.tensor(own.image_std)[:, None, None] + torch.tensor(own.image_mean)[:, None, None]
        shown.append(torch.nn.functional.adaptive_avg_pool2d(plain, 4))
    assert torch.allclose(*shown, atol=0.02)
    assert shown[0].std(0).max() > 0.05


def saved(image, kind, **settings):
    image.save(content := io.BytesIO(), kind, **settings)
    return np.asarray(Picture(content.getvalue(), "x").decode().convert("RGB"), int)


def test_images_are_seen_as_people_see_them():
    upright = Image.new("RGB", (32, 16), (200, 30, 30))
    upright.paste((30, 30, 200), (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (saved(upright.rotate(90, expand=True), "PNG", exif=exif) == np.asarray(upright)).all()
    assert np.abs(saved(upright.convert("CMYK"), "JPEG", quality=100) - np.asarray(upright)).max() <= 3
    assert (saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG") == 255).all()
    assert (saved(Image.new("P", (4, 4), 0), "GIF", transparency=0) == 255).all()
    assert (saved(Image.new("L", (4, 4), 77), "PNG") == 77).all()
    assert (saved(Image.fromarray(np.full((4, 4), 257 * 100, np.uint16)), "PNG") == 100).all()
    assert saved(Image.new("RGB", (3000, 1500)), "JPEG").shape == (512, 1024, 3)


def test_an_unreadable_image_is_named_and_counted(image_teacher, tmp_path):
    folder = write_folder(tmp_path / "photos", 8)
    (folder / "red/cut.png").write_bytes((folder / "red/002.png").read_bytes()[:200])
    (folder / "red/text.jpg").write_text("not an image")
    (folder / "red/._002.png").write_text("a Mac's")
    (folder / "Thumbs.db").write_text("")
    Image.new("L", (50, 9), 7).save(folder / "red/grey.JPG")
    report = tutee.distill(image_teacher, data=folder, student_layers=2, **QUICK).report
    assert report["rows"]["skipped"] == 2
    assert [name in " ".join(report["notes"]) for name in ("cut.png", "text.jpg", "._002")] == [True, True, False]
    assert sum(report["rows"][part] for part in ("train", "validation", "eval")) == 25


def test_labels_stay_with_their_images_past_an_unreadable_one():
    broken = {"bytes": b"no", "path": None}
    source = read(([picture("red", 0), broken, picture("blue", 1)], ["red", "green", "blue"]))
    assert (source.labels, source.skipped) == (["red", "blue"], 1)


def test_images_that_do_not_fit_in_memory_train_alike_and_beside_the_loop(image_teacher, photos, monkeypatch):
    def train():
        return tutee.distill(image_teacher, data=photos, student_layers=2, **QUICK).student

    first, threads, prepare = train(), set(), SoftTargets.prepare
    monkeypatch.setattr(decoding, "has_room", lambda size: False)
    for module in (teaching, slices):
        monkeypatch.setattr(module, "has_idle_cores", lambda device: True)
    monkeypatch.setattr(SoftTargets, "prepare", lambda *given: threads.add(threading.get_ident()) or prepare(*given))
    assert same_weights(first, train())
    assert threads and threading.get_ident() not in threads


def test_a_file_that_changes_under_a_run_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "has_room", lambda size: False)
    images = read(write_folder(tmp_path / "photos", 1, flat=True)).content
    picture("red", 7).save(tmp_path / "photos/000.png")
    with pytest.raises(TuteeError, match=r"000\.png has changed"):
        images.native()


@pytest.mark.parametrize("features", ["fitnet", "attention", "hidden"])
def test_a_resnet_teaches_a_new_vit(image_teacher, photos, tmp_path, features):
    config = {"model_type": "vit", "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    (tmp_path / "vit.json").write_text(
        json.dumps(config | {"intermediate_size": 32, "image_size": 12, "patch_size": 4})
    )
    result = tutee.distill(image_teacher, "vit.json", data=photos, features=features, **QUICK | {"steps": 30})
    assert result.report["models"]["student"]["score"] >= 0.9
    assert result.report["features"][0].startswith(f"{features}:vit.")


def test_plain_modules_and_callables_read_images(image_teacher, photos):
    result = tutee.distill(image_teacher, convnet(), data=photos, out="out", **QUICK | {"steps": 40})
    assert result.report["models"]["student"]["score"] >= 0.9
    assert tutee.predict("out", [picture("red", 5, (50, 70))])[0]["label"] == "red"
    asked = []

    def teacher(images):
        asked.extend(images)
        return [COLOURS[2 - np.asarray(image).mean((0, 1)).argmax()] for image in images]

    tutee.distill(teacher, convnet(channels=1), data=photos, teacher_output="labels", **QUICK)
    assert len(asked) == 60


def test_what_cannot_work_on_images_says_why(image_teacher, text_teacher, photos):
    with pytest.raises(TuteeError, match="reads text, not images"):
        tutee.distill(text_teacher, data=photos)
    with pytest.raises(TuteeError, match="reads images"):
        tutee.distill(image_teacher, data=["a", "b"])
    with pytest.raises(TuteeError, match="Name one with --student"):
        tutee.distill(convnet(), data=photos, labels=COLOURS)
    with pytest.raises(TuteeError, match="--image-size"):
        tutee.distill(image_teacher, convnet(), data=[picture("red", n, (20 + n, 20)) for n in range(20)])


def test_a_timm_model_gets_what_timm_would_give_it(image_teacher, photos):
    timm = pytest.importorskip("timm", reason="timm needs torchvision")
    student = timm.create_model("test_resnet", num_classes=3)
    result = tutee.distill(image_teacher, student, data=photos, features="attention", **QUICK | {"steps": 2})
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(student))
    expected = result.student(prepare(picture("red", 0))[None]).softmax(-1).max().item()
    assert tutee.predict(result, [picture("red", 0)])[0]["confidence"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("student", ["cut", "resnet"])
def test_a_backbones_student_lives_in_its_space(photos, tmp_path, student):
    teacher = save_image_model(tmp_path / "dino", "dinov2", head=False)
    given = {"student_layers": 1} if student == "cut" else {"student": save_image_model(tmp_path / "s", "resnet")}
    report = tutee.distill(teacher, data=photos, out="out", **given, **QUICK | {"steps": 30}).report
    scores = report["models"]["student"]["scores"]
    assert (report["task"], report["metric"]) == ("image-embedding", "recall@10")
    assert scores["cosine"] > 0.9 and scores["recall@10"] > 0.45
    picture("red", 0).save("photo.jpg")
    code, names = (tmp_path / "out/README.md").read_text().split("```python")[1].split("```")[0], {}
    exec(code.replace('"."', '"out"'), names)
    assert np.allclose(tutee.predict("out", "photo.jpg")[0]["embedding"], names["vector"].detach()[0], atol=1e-4)


class LeNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4 * 6 * 6, 3)

    def forward(self, x):
        return self.head(self.convolution(x).view(len(x), -1))


def test_models_written_in_the_usual_ways_train_and_are_judged_at_their_size(photos):
    teacher, sizes = convnet(), set()
    teacher[0].register_forward_pre_hook(lambda _, given: sizes.add(given[0].shape[2:]))
    given = {"data": photos, "labels": COLOURS, "image_size": 8, "teacher_weight": 0.5, **QUICK}
    result = tutee.distill(teacher, LeNet(), **given)
    tutee.evaluate(result, photos, teacher)
    assert sizes == {(8, 8)}
    grey = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    assert not same_weights(tutee.distill(teacher, grey, validation_share=0, **given).student, grey)


def test_an_image_beside_other_columns_is_left_to_the_users_options():
    rows = [{"image": picture("red", n), "text": "a", "label": 0} for n in range(3)]
    for reader in (Reader(set(), keep_items=True), Reader(set(), wants_columns=True)):
        assert "text" in reader.read(rows, "data").content


def test_classes_that_share_a_name_are_told_apart(tmp_path):
    teacher = save_image_model(tmp_path / "t", "vit", id2label={0: "crane", 1: "hen", 2: "crane"})
    result = tutee.distill(teacher, data=[picture("red", n) for n in range(9)], student_layers=1, **QUICK)
    assert result.report["classes"] == ["crane (0)", "hen", "crane (2)"]


def test_new_weights_get_attention_transfer_unless_told_otherwise(image_teacher, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "MIN_STEPS", 2)
    image_model("vit").config.to_json_file(tmp_path / "vit.json")
    given = {"data": photos, "control": False, "teacher_weight": 1, "views": 2, "quiet": True}
    assert tutee.distill(image_teacher, "vit.json", **given).recipe["features"] == ["attention"]
    assert not tutee.distill(image_teacher, "vit.json", features="none", **given).report["features"]


@pytest.mark.parametrize("side", [16, 128])
def test_a_grey_batch_has_its_channel_last_and_is_the_same_at_every_visit(side):
    def centre(image):
        return scaled_to((side, side))(image.crop((2, 2, 30, 30)))

    pictures = [Picture(Image.effect_noise((32, 32), 50), "") for _ in range(3)]
    readable(pictures)
    images, look, kept, cpu = Images.of(pictures).take(np.arange(6)), Look(centre, 1), {}, torch.device("cpu")
    first = look.batch(images, cpu, kept)
    assert first.stride(1) == 1
    assert torch.equal(first[0], centre(pictures[0].image()))
    assert torch.equal(look.batch(images.take(np.array([4, 0, 1])), cpu, kept), first[[4, 0, 1]])
