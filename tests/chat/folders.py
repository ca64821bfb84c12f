import json

from devtools.stand_ins import write_chat_files
from devtools.tiny import CONFIGS


def make_folder(folder, model_type, **config):
    """All that `load_tokenizer` reads."""
    write_chat_files(folder, model_type)
    (folder / "config.json").write_text(json.dumps(CONFIGS[model_type] | config))
    return folder
