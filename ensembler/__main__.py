from ensembler.cli import main

raise SystemExit(main())
