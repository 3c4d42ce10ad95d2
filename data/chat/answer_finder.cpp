#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/chat/answer_finder.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// How far two texts agree. Where they part within a word or a tag, that is left out.
size_t shared_length(std::string_view first, std::string_view second) {
  const size_t length = std::ranges::mismatch(first, second).in1 - first.begin();
  if (length == std::min(first.size(), second.size())) return length;
  return first.substr(0, length).find_last_of(" \n>]") + 1;
}

// Such as "<|eot_id|>" or "[/INST]", or else the first word.
std::string_view first_tag(std::string_view text) {
  text = trimmed(text);
  const size_t end = text.starts_with('<')   ? text.find('>')
                     : text.starts_with('[') ? text.find(']')
                                             : std::string_view::npos;
  return text.substr(0, end != std::string_view::npos ? end + 1 : text.find_first_of(" \n"));
}

}  // namespace

// A rendered chat as the turns' own words, and the gaps that the template has put between them.
struct AnswerFinder::Layout {
  /// Marks that follow each other, from `first` to before `last`.
  struct Run {
    size_t first = 0;
    size_t last = 0;
    bool has_call = false;

    size_t size() const { return last - first; }
  };

  Layout(const jinja::Text& rendered, size_t turns) : text(rendered.bytes()), runs(turns) {
    for (const jinja::Text::Mark& mark : rendered.marks()) {
      if (mark.origin == jinja::Text::kGenerated) continue;
      const size_t turn = ChatTemplate::turn_of(mark);
      Run& run = runs[turn];
      if (run.size() == 0) run = {marks.size(), marks.size()};
      if (run.last == marks.size()) ++run.last;
      run.has_call = run.has_call || mark.origin == ChatTemplate::origin_of(turn, true);
      marks.push_back(mark);
    }
  }

  size_t gap_begin(size_t mark) const { return mark > 0 ? marks[mark - 1].end : 0; }
  /// The gap before a mark, or after the last one.
  std::string_view gap(size_t mark) const {
    const size_t end = mark < marks.size() ? marks[mark].begin : text.size();
    return std::string_view(text).substr(gap_begin(mark), end - gap_begin(mark));
  }
  std::string_view tail() const { return gap(marks.size()); }

  std::string text;
  std::vector<jinja::Text::Mark> marks;
  /// Each turn's first.
  std::vector<Run> runs;
};

AnswerFinder::AnswerFinder(ChatTemplate chat_template) : template_(std::move(chat_template)) {
  const Chat& sample = template_.sample();
  const size_t turns = sample.turns.size();
  const Layout whole(template_.render(sample, turns, false), turns);
  check_nothing_is_lost(sample, whole);
  opener_ = Layout(template_.render(sample, turns - 1, true), turns).tail();
  const Layout unprompted(template_.render(sample, turns - 1, false), turns);
  has_generation_prompt_ = opener_ != unprompted.tail();
  last_closer_ = first_tag(whole.tail());
  const std::string_view between = trimmed(whole.gap(whole.runs[turns - 3].last));
  // It may be no more than the header of the user's turn.
  const bool is_header = trimmed(whole.gap(whole.runs[turns - 4].first)).ends_with(between) &&
                         first_tag(between) != first_tag(unprompted.tail());
  if (!last_closer_.empty() && between.starts_with(last_closer_)) {
    middle_closer_ = last_closer_;
  } else if (!is_header && between.starts_with('<')) {
    middle_closer_ = first_tag(between);
  }
}

void AnswerFinder::check_nothing_is_lost(const Chat& chat, const Layout& layout) const {
  for (size_t turn = 0; turn < chat.turns.size(); ++turn) {
    if (chat.calls_tools(turn) && !layout.runs[turn].has_call)
      template_.refuse(fmt::format("leaves out the tool calls of turn {}", turn + 1));
    // Some models are meant to see no system turn.
    if (layout.runs[turn].size() == 0 && !chat.has_role(turn, "system") &&
        !trimmed(chat.text_of(turn)).empty())
      template_.refuse(fmt::format("leaves out the text of turn {}", turn + 1));
  }
}

size_t AnswerFinder::begin_of(const Chat& chat, size_t turn, const Layout& layout) const {
  const size_t first = layout.runs[turn].first;
  const size_t own_words = layout.marks[first].begin;
  if (turn == 0) return own_words;
  const std::string_view gap = layout.gap(first);
  std::string opener = opener_;
  // Rendering each turn's prompt would take time in the square of the turns.
  if (!chat.has_role(turn - 1, "user") || !(gap.starts_with(opener) || opener.starts_with(gap)))
    opener = Layout(template_.render(chat, turn, true), turn).tail();
  const size_t shared = shared_length(gap, opener);
  const std::string_view rest = gap.substr(shared);
  if (!chat.calls_tools(turn)) {
    // The model writes what the prompt lacks, such as an empty <think>, unless that is the header.
    const bool is_written = shared == opener.size() && (has_generation_prompt_ || rest == " ");
    return own_words - (is_written ? rest.size() : 0);
  }
  if (shared < opener.size() && !middle_closer_.empty() &&
      rest.find(middle_closer_) != std::string_view::npos)
    template_.refuse(
        fmt::format("needs {{% generation %}} to show where turn {} begins", turn + 1));
  return own_words - rest.size();
}

size_t AnswerFinder::end_of(const Chat& chat, size_t turn, const Layout& layout) const {
  const Layout::Run& run = layout.runs[turn];
  const std::string& closer = turn + 1 == chat.turns.size() ? last_closer_ : middle_closer_;
  const size_t place = layout.gap(run.last).find(closer);
  if (closer.empty() ? !run.has_call : place != std::string_view::npos)
    return layout.gap_begin(run.last) + place + closer.size();
  // It ends in another way, as tool calls may. That shows when it is the last turn.
  const Layout alone(template_.render(chat, turn + 1, false), turn + 1);
  const size_t after = run.first + std::clamp<size_t>(alone.runs[turn].size(), 1, run.size());
  const std::string_view gap = layout.gap(after);
  const std::string_view ending = gap.substr(0, shared_length(gap, alone.tail()));
  return layout.gap_begin(after) + ending.size() - jinja::trailing_space(ending);
}

std::vector<AnswerFinder::Span> AnswerFinder::answers_in(const Chat& chat,
                                                         const jinja::Text& text) const {
  const Layout layout(text, chat.turns.size());
  check_nothing_is_lost(chat, layout);
  std::vector<Span> spans;
  for (const jinja::Text::Mark& mark : text.marks()) {
    if (mark.origin == jinja::Text::kGenerated) spans.push_back({mark.begin, mark.end});
  }
  for (size_t turn = 0; turn < chat.turns.size(); ++turn) {
    if (!chat.has_role(turn, "assistant") || layout.runs[turn].size() == 0) continue;
    if (!chat.is_learned(turn)) {
      const size_t words = layout.marks[layout.runs[turn].first].begin;
      std::erase_if(spans,
                    [&](const Span& span) { return span.begin <= words && words < span.end; });
    } else if (!template_.has_generation_tags()) {
      spans.push_back({begin_of(chat, turn, layout), end_of(chat, turn, layout)});
    }
  }
  std::ranges::sort(spans, {}, &Span::begin);
  return spans;
}

}  // namespace fulmen::detail
