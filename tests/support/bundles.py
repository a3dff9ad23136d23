"""Opens a support bundle, and looks for planted values in it."""

import base64
import json
import tarfile

import yaml


class Bundle:
    def __init__(self, path):
        with tarfile.open(path) as archive:
            members = {member.name.partition("/")[2]: member for member in archive}
            self.texts = {name: archive.extractfile(m).read().decode() for name, m in members.items()}
        self.index = yaml.safe_load(self.texts["index.yaml"])
        assert {entry["file"] for entry in self.index["files"]} == self.texts.keys() - {"index.yaml"}

    def __getitem__(self, name):
        return json.loads(self.texts[name])

    def missing(self, why):
        return {entry["what"]: entry["why"] for entry in self.index[why]}

    def files_with(self, value):
        """The files that hold the value, as it is or anywhere in base64."""
        raw = value.encode()
        forms = [value, *(base64.b64encode(raw[skip:]).decode()[:-4] for skip in range(3))]
        return [name for name, text in self.texts.items() if any(form in text for form in forms)]
