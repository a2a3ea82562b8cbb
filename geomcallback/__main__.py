from geomcallback.cli.main import main

raise SystemExit(main())
