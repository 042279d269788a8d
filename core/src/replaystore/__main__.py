from replaystore._cli import main

raise SystemExit(main())
