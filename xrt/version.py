VERSION = "0.1.0"
TESTED = {"Ray": "2.61", "JAX": "0.10 and 0.12"}


def untested(package: str, version: str, missing: Exception) -> str:
    tested = f"xrt is tested with {package} {TESTED[package]}"
    return f"{package} {version} lacks a private name that xrt needs: {missing}. {tested}."
