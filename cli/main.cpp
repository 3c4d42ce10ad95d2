#include <fulmen/cli/app.h>

int main(int argc, char** argv) { return fulmen::App().run(argc, argv); }
