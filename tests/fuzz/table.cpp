#include <fulmen/data/tables/table_data.h>

#include "target.h"

void fulmen::fuzz::try_input(const std::string& bytes) {
  TableData data({.path = as_file(bytes), .target = "y", .loader = {.prefetch = 0}});
  DataLoader loader = data.train_dataloader().value();
  require(loader.next().value()["x"].isfinite().all().item<bool>());
}
