"""Start the web UI: `python webui.py [--port 7860] [--share]`. It is the same as `trl-ext webui`."""

from trl_ext.webui import main

if __name__ == "__main__":
    main()
