from xrt.cli.main import app

app(prog_name="xrt")
