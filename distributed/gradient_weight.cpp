#include <fulmen/distributed/gradient_weight.h>
#include <fulmen/distributed/message.h>

namespace fulmen {

double GradientWeight::factor() {
  if (!factor_) receive(group_->exchange("the weights of the batches", message()));
  return factor_.value();
}

std::string GradientWeight::message() const {
  return detail::MessageWriter().number(own_.weight).number(own_.weighted_loss).bytes();
}

void GradientWeight::receive(const std::vector<std::string>& messages) {
  if (factor_) return;
  detail::LossTotals totals;
  for (const std::string& bytes : messages) {
    detail::MessageReader reader(bytes);
    totals.weight += reader.number<double>();
    totals.weighted_loss += reader.number<double>();
  }
  factor_ = weigh_(totals);
}

}  // namespace fulmen
