from banditstream.commands import main

main(prog_name="banditstream")
