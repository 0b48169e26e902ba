from fl_lab.cli import app

app(prog_name="fedkeel")
