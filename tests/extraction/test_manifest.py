import json
import math
import unicodedata

import pytest

import zoo
from zoo.extraction.manifest import find, read_manifest

ROWS = [
    {"id": "007", "text": 'Two lines,\n"quoted"; é', "images": ["a b.png", "été/c.png"], "max_pixels": 4096},
    {"id": 8, "video": "v.mp4", "fps": 0.5},
    {"id": "x", "text": "=1+1", "video": "v.mp4", "indices": [0, -1]},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = """id,text,images,video,fps,indices,max_pixels
007,"Two lines,
""quoted""; é","['a b.png', 'été/c.png']",,,,4096
8,,,v.mp4,0.5,,
x,=1+1,,v.mp4,,0 -1,
"""
EUROPEAN = """sep=;
My clips;;

 ID ;Text;Image Paths;Video;FPS;Indices;Max Pixels;Label;
007;"Two lines,
""quoted""; é";"[""a b.png"", ""été/c.png""]";;;;4096,0;cat;
;;;;;;;;
8;;; v.mp4 ;0,5;;;dog;
x;=1+1;;v.mp4;;0,-1;;;
"""


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.csv", encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(content, encoding, newline=newline)
        return read_manifest(tmp_path / name)

    return run


@pytest.mark.parametrize(
    "content",
    [JSONL, f"\n{JSONL}\n \n", CSV, EUROPEAN, EUROPEAN.replace(";", "\t").replace("\t é", "; é")],
    ids=range(5),
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_manifests_as_people_save_them_give_the_same_rows(read, content, encoding, newline):
    entries = read(content, encoding=encoding, newline=newline)
    assert [(entry.id, entry.text, entry.images, entry.video, entry.options, entry.fault) for entry in entries] == [
        ("007", 'Two lines,\n"quoted"; é', ["a b.png", "été/c.png"], None, {"max_pixels": 4096}, None),
        ("8", "", [], "v.mp4", {"fps": 0.5}, None),
        ("x", "=1+1", [], "v.mp4", {"indices": [0, -1]}, None),
    ]


TABLE = {
    "id": [17, 18, 19],
    "text": ["NaN", None, "It's é"],
    "image": [None, ["a b.png", "it's.png"], None],
    "video": ["v.mp4", None, None],
    "indices": [[0, 5], None, None],
    "max_pixels": [None, 4096, None],
}


def pandas_writers():
    def frame():
        return pytest.importorskip("pandas").DataFrame(TABLE).astype({"id": float})

    def dumped(orient, **options):
        return lambda path: path.write_text(json.dumps(frame().to_dict(orient), **options))

    for orient in ("records", "columns", "index", "split", "table"):
        yield pytest.param(lambda path, orient=orient: frame().to_json(path, orient=orient), id=orient)
    yield pytest.param(dumped("records", indent=2), id="records with NaN")
    yield pytest.param(dumped("list"), id="lists")
    yield pytest.param(lambda path: frame().astype({"id": int}).to_csv(path, na_rep="NA"), id="csv")


def datasets_writers():
    def table():
        datasets = pytest.importorskip("datasets")
        return datasets.Dataset.from_dict(TABLE).cast_column("image", datasets.List(datasets.Image()))

    for options in ({}, {"lines": False}, {"indent": 1}):
        yield pytest.param(lambda path, options=options: table().to_json(path, **options), id=f"datasets {options}")
    yield pytest.param(lambda path: table().to_csv(path), id="datasets csv")


@pytest.mark.parametrize("write", [*pandas_writers(), *datasets_writers()])
def test_manifests_as_libraries_write_them_give_the_same_rows(tmp_path, write):
    write(tmp_path / "rows")
    entries = read_manifest(tmp_path / "rows")
    assert [(entry.id, entry.images, entry.video, entry.options, entry.fault) for entry in entries] == [
        ("17", [], "v.mp4", {"indices": [0, 5]}, None),
        ("18", ["a b.png", "it's.png"], None, {"max_pixels": 4096}, None),
        ("19", [], None, {}, None),
    ]
    assert (entries[0].text, entries[2].text) == ("NaN", "It's é")


@pytest.mark.parametrize(
    "cell", ["""['a.png' "it's.png"]""", """("a.png", "it's.png")""", """['a.png'\n "it's.png"]""", "a.png | it's.png"]
)
def test_a_list_in_a_cell_is_read_as_python_and_numpy_print_it(read, cell):
    assert read(json.dumps({"id": 1, "images": cell, "video": math.nan}))[0].images == ["a.png", "it's.png"]


def test_a_list_of_video_files_is_not_taken_for_frames(read, tmp_path):
    *parts, _ = read('{"id": 1, "videos": ["a.mp4", "b.MOV"]},')[0].content(tmp_path, {})
    assert [part["video"] for part in parts] == [tmp_path / "a.mp4", tmp_path / "b.MOV"]


def test_a_stray_quote_within_one_line_fails_only_that_row(read):
    faults = [entry.fault for entry in read('id,text\n1,"Hi" she said\n2,b\n')]
    assert "a quote is not closed" in faults[0]
    assert faults[1:] == [None]


def test_notes_that_resemble_a_rare_column_are_only_unused(read, caplog):
    assert read("id,video,video_id,frames,details,height\n1,a,b,3,c,4\n")[0].fault is None
    assert "not using 'details', 'frames', 'height', 'video_id'" in caplog.text


def test_lines_are_those_of_the_file_and_unused_columns_are_named(read, caplog):
    assert [entry.line for entry in read(EUROPEAN)] == [5, 8, 9]
    assert "not using 'Label'" in caplog.text


def test_text_stays_text(read):
    text = " a\u2028b\x0c" + "long " * 50_000
    assert read(f'id,text\n1,"{text}"\n2, NA\n')[0].text == text
    assert read(json.dumps({"id": 1, "text": text}, ensure_ascii=False))[0].text == text


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_path_is_found_however_its_accents_and_slashes_are_written(tmp_path, form):
    (path := tmp_path / unicodedata.normalize(form, "mes étés/a.mp4")).parent.mkdir()
    path.touch()
    for written in ("mes étés/a.mp4", ".\\mes e\u0301te\u0301s\\a.mp4", str(path)):
        assert find(written, tmp_path).samefile(path)


def test_a_row_that_chooses_frames_sets_the_flags_aside(read, tmp_path):
    flags = {"num_frames": 8, "max_pixels": 900}
    own, plain = (entry.content(tmp_path, flags)[0] for entry in read("id,video,fps\n1,a,3\n2,a,\n"))
    part = {"type": "video", "video": tmp_path / "a"}
    assert (own, plain) == (part | {"fps": 3, "max_pixels": 900}, part | flags)


def test_a_row_that_chooses_among_its_frames_keeps_the_flag_that_times_them(read, tmp_path):
    (part, _) = read("id,video,num_frames,uid\n1,a|b,1,7\n")[0].content(tmp_path, {"fps": 1, "indices": [0]})
    assert part == {"type": "video", "video": [tmp_path / "a", tmp_path / "b"], "fps": 1, "num_frames": 1}


def test_rows_swallowed_by_a_stray_quote_are_pointed_out(read, caplog):
    read('id,text,video\na,"12 inch,x.mp4\nb,hi,y.mp4\nc,a 5",z.mp4\n')
    assert "line 2: a cell holds lines that look like rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ('{"id": 1, "text": "a"}\n{"id": 2, "text": "b"', "not valid JSON"),
        ('{"id": 1, "text": "a"}\n"b"', "not a JSON object"),
        ('{"id": 1, "text": "a"}\n{"id": "1", "text": "b"}', "line 1 has the same id"),
        ('\n{"text": "a"}', '"id" must be'),
        ('\n{"id": 1, "text": 5}', '"text" must be a string'),
        ('\n{"id": 1, "images": [3]}', "a list of paths"),
        ('\n{"id": 1}', "no text, image or video"),
        ("id,text\n1,a,b", "3 cells under 2 columns"),
        ("id,text,video\n1,a", "2 cells under 3 columns"),
        ('id,text,label\n1, "a, b"', "a space stands before a quote"),
        ('id,video,times\n1,a,"0,5 1,5"', "decimal"),
        ("id;video;max_pixels\n1;a;50.176", "whole numbers with no separators, not '50.176'"),
        ("id;video;times\n1;a;0,5", "decimal"),
        ("id,video,fps\n1,a,fast", "fps takes numbers"),
        ("id,video,fps\n1,a,inf", "fps must be a positive number"),
        ('\n[{"id": 1, "text": "a"}, {"id": 1.0, "text": "b"}]', "line 2 has the same id"),
        ('\n{"id": 1.5, "text": "a"}', '"id" must be'),
        ('\n{"id": 9007199254740993.0, "text": "a"}', '"id" must be'),
        ('\n{"id": 1, "image": {"path": "a", "max_pixels": 64}}', "this one has ['path', 'max_pixels']"),
        ('{"id": 0, "text": "a"}\n{"id": 1, "image": "a", "image": "b"}', "two columns give images"),
    ],
)
def test_a_bad_row_keeps_its_line_and_cause(read, content, fault):
    entry = read(content)[-1]
    assert entry.line == 2
    assert fault in entry.fault


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("id,text\n1,a\n2,é", "cp1252", "line 3: this is not UTF-8"),
        ('id,text\n1,a\n2,"b\n3,c', "utf-8", "line 3: a quote is not closed"),
        ("name,caption\n1,a", "utf-8", "line 1: there is no header with \"id\".*'name,caption'"),
        ("id,text,vidoe\n1,a,b", "utf-8", "line 2: there is no column 'vidoe'; write video"),
        ("id,text,Prompt\n1,a,b", "utf-8", "line 2: two columns give text"),
        ('[{"id": 1},\n{"id": }]', "utf-8", "line 2: this is not valid JSON"),
        ('[{"id": 1},', "utf-8", "the array is not closed"),
        ("id,text,image_1\n1,a,b", "utf-8", "cannot apply 'image_1': list them all in one column"),
        ("id,text,enable_thinking\n1,a,true", "utf-8", "cannot apply 'enable_thinking'"),
        ("id,video,video_strat\n1,a,2", "utf-8", "write video_start"),
        ("PK\x03\x04", "utf-8", "workbook"),
        ("id,text\n", "utf-8", "has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_line_and_cause(read, content, encoding, message):
    with pytest.raises(zoo.InputError, match=message):
        read(content, encoding=encoding)
