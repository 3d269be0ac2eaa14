"""The page in Chromium, against a real server with tiny models.

The tests are in the files imported below. They are collected here so that one process, with one server, runs them all.
"""

import pytest
from host.server import Server

_FILES = ("action", "comparing", "every_template", "journeys", "panel", "runs", "toggle", "workflows")
pytest.register_assert_rewrite(*(f"web.{name}" for name in _FILES))

from .action import *
from .comparing import *
from .editor import Editor, link_packs, open_browser
from .every_template import *
from .journeys import *
from .panel import *
from .runs import *
from .toggle import *
from .workflows import FOLDER


@pytest.fixture(scope="module")
def session(comfyui, tmp_path_factory):
    from . import checkpoints

    folder = tmp_path_factory.mktemp("browser")
    link_packs(folder, "shrinking_nodes", "browser_nodes")
    with open_browser() as browser, Server(folder, packs=(FOLDER, "second-copy")) as server:
        checkpoints.add_krea2(server)
        checkpoints.add_flux(server)
        yield Editor(browser, server)


@pytest.fixture
def editor(session):
    session.errors.clear()
    session.close_other_tabs()
    session.show_panel()
    session.take_launches()
    yield session
    assert not session.errors
