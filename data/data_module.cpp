#include <fulmen/data/data_module.h>

namespace fulmen {

DataInfo DataModule::data_info() { return {}; }

}  // namespace fulmen
