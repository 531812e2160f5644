import subprocess
import sys

HIDING_COMPOSER = """
import sys

class Hidden:
    def find_spec(name, *_):
        if name == "composer":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Hidden)
import speed_strategy.recipe.train
print("imported")
import speed_strategy.composer
"""


def test_only_the_adapter_needs_composer_and_says_how_to_install_it():
    result = subprocess.run([sys.executable, "-c", HIDING_COMPOSER], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert 'pip install "speed-strategy[composer]"' in result.stderr.splitlines()[-1]
