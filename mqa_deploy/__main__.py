from mqa_deploy.cli import main

main()
