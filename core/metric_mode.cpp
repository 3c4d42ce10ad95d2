#include <fmt/format.h>
#include <fulmen/core/metric_mode.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cctype>

namespace fulmen::detail {
namespace {

// These settle it, whatever they stand beside: dice_loss, top1_error.
constexpr std::string_view kLossWords = "loss error err";
constexpr std::string_view kLowerWords =
    "mse rmse msle rmsle mae mape smape nll ce bce xent perplexity ppl bpc bpb wer "
    "cer eer ece fid lpips brier kl kld rmsd";
constexpr std::string_view kHigherWords =
    "acc accuracy precision recall auc auroc auprc aupr ap map f1 fbeta fscore iou miou dice "
    "jaccard psnr ssim bleu rouge rougel meteor r2 reward mcc kappa corr corrcoef correlation "
    "pearson spearman ndcg mrr specificity sensitivity top1 top5";
// These may turn a metric round, or make another quantity of it: neg_loss, acc_drop, loss_scale.
constexpr std::string_view kTurningWords =
    "neg negative minus inv inverse gap diff delta drop gain reduction improvement std var scale "
    "weight count";

// The parts of a name: between its signs, and also as capitals and digits divide those.
std::vector<std::string> words_of(std::string name) {
  const auto is_sign = [](unsigned char letter) { return std::isalnum(letter) == 0; };
  std::ranges::replace_if(name, is_sign, ' ');
  std::string by_capitals;
  std::string without_digits;
  unsigned char previous = ' ';
  for (const unsigned char letter : name) {
    if (std::isupper(letter) != 0 && std::isupper(previous) == 0) by_capitals += ' ';
    by_capitals += static_cast<char>(letter);
    without_digits += std::isdigit(letter) != 0 ? ' ' : static_cast<char>(letter);
    previous = letter;
  }
  std::string joined = name;
  std::erase(joined, ' ');
  std::vector<std::string> words =
      split(lowercase(fmt::format("{} {} {}", name, by_capitals, without_digits)), ' ');
  // As in cross_entropy and logloss.
  if (lowercase(joined).find("crossentropy") != std::string::npos ||
      lowercase(joined).ends_with("loss"))
    words.emplace_back("loss");
  return words;
}

}  // namespace

void describe_mode(Schema& schema, std::optional<std::string>& mode) {
  schema
      .field("mode", mode,
             "Whether lower or higher is better; by default, as the metric's name says")
      .one_of({"min", "max"});
}

std::string mode_of(const std::string& metric, const std::optional<std::string>& mode) {
  if (mode) return *mode;
  if (metric == "step" || metric == "epoch" || metric == "global_step") return "max";
  const std::vector<std::string> words = words_of(metric);
  const auto has = [&](std::string_view known) {
    return std::ranges::find_first_of(words, split(known, ' ')) != words.end();
  };
  if (!has(kTurningWords)) {
    if (has(kLossWords)) return "min";
    if (has(kLowerWords) != has(kHigherWords)) return has(kLowerWords) ? "min" : "max";
  }
  throw OptionError(
      "mode", fmt::format("is needed, since the name '{}' does not say whether lower "
                          "or higher is better. Check its spelling, or set this to min or max.",
                          metric));
}

}  // namespace fulmen::detail
