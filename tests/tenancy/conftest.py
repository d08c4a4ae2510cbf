import pytest
import yaml

from router.tenancy.roster import Source
from tests.rig.stack import SECRET


@pytest.fixture
def config(tmp_path):
    """Writes the config file, from text or from settings, and gives its source."""

    def write(text="", **settings):
        file = tmp_path / "config.yaml"
        file.write_text(text or yaml.safe_dump(settings))
        return Source(file, {}, {"WARMROUTE_SALT_SECRET": SECRET, "A_KEY": "from-env"})

    return write
