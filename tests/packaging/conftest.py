def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="install every plugin from each source")
