from fl_server.cli import app

app(prog_name="fl-server")
