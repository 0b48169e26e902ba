from fl_client.cli import app

app(prog_name="fl-client")
