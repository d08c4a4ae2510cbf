"""Opens config files that an earlier release took. CHANGELOG.md names each change."""

from typing import Any

from router.config.base import as_list


def current_permissions(allow: Any) -> Any:
    """`mm_payload` opened nothing."""
    allow = as_list(allow)
    return [name for name in allow if name != "mm_payload"] if isinstance(allow, list) else allow
