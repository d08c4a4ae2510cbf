"""Real nginx, with all of its files in one folder."""

from router.lab import processes
from tests.rig.programs import program
from tests.rig.stack import until


async def start_nginx(stack, folder, site):
    folders = "".join(
        f"{kind}_temp_path {folder}/{kind};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (config := folder / "nginx.conf").write_text(
        f"user root; daemon off; master_process off; pid {folder}/pid; events {{}} "
        f"http {{ access_log off; {folders}\n{site} }}"
    )
    stack.enter_context(processes.child([program("nginx"), "-e", "stderr", "-c", config]))
    await until((folder / "pid").exists)
