"""Drives an index and a plain dict side by side."""

import tempfile
from pathlib import Path

import toy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tensorret import Index

NAMES = st.sampled_from([f"{letter}.png" for letter in "abcdefgh"])
TILES = st.lists(st.integers(1, 12), min_size=5, max_size=8, unique=True)


class IndexAndDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.work = tempfile.TemporaryDirectory()
        self.photos = toy.folder(Path(self.work.name) / "photos", [])
        self.method = toy.method(words=toy.Words(freeze=35), verify=toy.Overlap(depth=2))
        self.index = Index(Path(self.work.name) / "index", self.method)
        self.files, self.indexed = {}, {}

    def teardown(self):
        self.work.cleanup()

    @rule(files=st.dictionaries(NAMES, TILES, min_size=1, max_size=4))
    def write_files_and_add(self, files):
        for name, tiles in files.items():
            toy.picture(tiles).save(self.photos / name)
        self.files |= files
        self.update()

    @precondition(lambda self: self.files)
    @rule(data=st.data(), new=NAMES)
    def rename_a_file_and_add(self, data, new):
        old = data.draw(st.sampled_from(sorted(self.files)))
        (self.photos / old).replace(self.photos / new)
        self.files[new] = self.files.pop(old)
        self.update()

    def update(self):
        self.index.add(self.photos, prune=True)
        self.indexed = dict(self.files)

    @precondition(lambda self: self.indexed)
    @rule(data=st.data())
    def remove(self, data):
        name = data.draw(st.sampled_from(sorted(self.indexed)))
        self.index.remove(name)
        del self.indexed[name]

    @rule()
    def reopen(self):
        self.index = Index.open(self.index.folder)

    @rule()
    def compact(self):
        self.index.compact()

    @invariant()
    def searches_agree(self):
        query = range(1, 7)
        shared = {name: len(set(tiles) & set(query)) for name, tiles in self.indexed.items()}
        hits = self.index.search(toy.picture(query), top=None)[0]
        assert [(hit.image, hit.score) for hit in hits] == sorted(shared.items(), key=lambda x: (-x[1], x[0]))


TestIndexAndDict = IndexAndDict.TestCase
TestIndexAndDict.settings = settings(
    max_examples=8, stateful_step_count=15, deadline=None, derandomize=True, database=None
)
