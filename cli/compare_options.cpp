#include <fmt/format.h>
#include <fulmen/cli/compare_options.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/metric_mode.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/precisions.h>

namespace fulmen::detail {

void CompareOptions::describe(Schema& schema) {
  schema.field("precisions", precisions, "Separated by commas; the first is the reference");
  schema.field("seeds", seeds, "Runs of each precision, from seed_everything upwards").min(1);
  schema
      .field("tolerance", tolerance,
             "How much worse is too much, as a share of the reference's value")
      .min(0);
  schema.field(
      "metric", metric,
      "What to judge on; by default val_loss, or else train_loss. A test_ metric runs the test");
  describe_mode(schema, mode);
  schema.field("layers", layers,
               "Do not train, but rank the layers by what each precision does to them");
  schema.field("batches", batches, "Training batches to rank the layers on").min(1);
}

CompareOptions take_compare_options(Node& tree) {
  CompareOptions options;
  const Node own = take_options(tree, schema_of(options));
  const Location& where = nearest_node(own, "precisions").where;
  std::vector<std::string> names;
  for (std::string listed : options.precisions) {
    std::erase(listed, ' ');
    for (const std::string& spelling : split(listed, ',')) {
      try {
        names.push_back(policy_of(spelling).name);
      } catch (const OptionError& error) {
        where.fail("an entry of option 'precisions' " + error.problem());
      }
      if (std::ranges::count(names, names.back()) > 1)
        where.fail(fmt::format("option 'precisions' lists {} twice. Remove one.", names.back()));
    }
  }
  if (names.size() < 2 && !options.layers)
    where.fail("option 'precisions' needs at least two, as in 32-true,16-mixed.");
  options.precisions = names;
  return options;
}

}  // namespace fulmen::detail
