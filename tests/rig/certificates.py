"""A private certificate authority, made with openssl."""

import ssl
import subprocess

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder = folder
        usage = "keyUsage=critical,keyCertSign"
        self.file, self._key = self._make(name, "-addext", usage)

    def issue(self, name, alternative_name):
        """Gives the settings `cert_file` and `key_file`."""
        signed = ("-CA", self.file, "-CAkey", self._key, "-addext", "basicConstraints=CA:FALSE")
        files = self._make(name, *signed, "-addext", f"subjectAltName={alternative_name}")
        return dict(zip(("cert_file", "key_file"), files, strict=True))

    def trust(self):
        return ssl.create_default_context(cafile=self.file)

    def _make(self, name, *options):
        files = [str(self._folder / f"{name}.{kind}") for kind in ("crt", "key")]
        request = ["openssl", "req", "-x509", *_NEW_KEY, "-subj", f"/CN={name}", *options]
        subprocess.run([*request, "-out", files[0], "-keyout", files[1]], check=True)
        return files
