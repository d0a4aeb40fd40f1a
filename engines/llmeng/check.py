"""Takes the engine's flags, and exits with 2 and the reason if they or the models' configs would be refused.

It reads no weights and imports no torch, so the harness can ask before it starts anything.
"""

import sys

from engines.llmeng.config import find_model, read_config
from engines.llmeng.settings import StartError, parse_flags
from engines.llmeng.support import check_features, check_limits, read_draft, without_prefix_cache

INSISTS = "--needs-prefix-cache"  # The engine itself would just go without it.


def main(arguments: list[str]) -> int:
    try:
        settings = parse_flags([each for each in arguments if each != INSISTS])
        config = read_config(find_model(settings.model, with_weights=False))
        check_features(settings, config)
        check_limits(settings, config)
        if INSISTS in arguments and (reason := without_prefix_cache(settings)):
            raise StartError(f"{reason} has no prefix cache; leave prefix_cache out")
        if settings.draft_model:
            read_draft(settings.draft_model, settings, config, with_weights=False)
    except StartError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
