// Tables as people save them. tests/python/test_tables.py has those that pandas writes.
#include <fulmen/data/tables/table_data.h>

#include "support/tables.h"

namespace fulmen::test {
namespace {

// Of text whose characters are all below U+0800.
std::string as_utf16(const std::string& text) {
  std::string wide = "\xFF\xFE";
  for (size_t place = 0; place < text.size(); ++place) {
    unsigned code = static_cast<unsigned char>(text[place]);
    if (code >= 0x80)
      code = (code & 0x1FU) << 6U | (static_cast<unsigned char>(text[++place]) & 0x3FU);
    wide += {static_cast<char>(code & 0xFFU), static_cast<char>(code >> 8U)};
  }
  return wide;
}

Batch samples_in(const std::string& text, const TableFormatOptions& format = {},
                 const std::string& name = "pets.csv") {
  const TempDir folder;
  TableData data({.path = folder.write(name, text),
                  .target = "adopted",
                  .split = {.val_fraction = 0},
                  .format = format,
                  .loader = {.batch_size = 16}});
  return {{"x", all_of(data.train_dataloader(), "x")}, {"y", all_of(data.train_dataloader(), "y")}};
}

bool is_like_the_clean_file(const Batch& samples) {
  const Batch clean = samples_in(pets_csv());
  return samples["x"].equal(clean["x"]) && samples["y"].equal(clean["y"]);
}

TEST(TableFile, GivesTheSameSamplesHoweverItWasSaved) {
  const std::string clean = pets_csv();
  const std::string tabs = replaced(clean, ",", "\t");
  std::string quoted = "\"" + replaced(replaced(clean, ",", "\",\""), "\n", "\"\n\"");
  quoted.pop_back();
  const std::map<std::string, std::string> variants = {
      {"crlf.csv", replaced(clean, "\n", "\r\n")},
      {"cr.csv", replaced(clean, "\n", "\r")},
      {"bom.CSV", "\xEF\xBB\xBF" + clean},
      {"unicode.txt", as_utf16(replaced(tabs, "\n", "\r\n"))},
      {"tabs.Tsv", tabs},
      {"tabs.csv", tabs},
      {"german.csv", replaced(replaced(clean, ",", ";"), ".", ",")},
      {"quoted.csv", quoted},
      {"spaces.csv", replaced(clean, ",", ", ")},
      {"spaces_and_quotes.csv", replaced(quoted, ",", ", ")},
      {"empty_rows.csv", "\n" + replaced(clean, "yes\n", "yes\n\n,,\n  \n") + "\n\n"},
      {"title.csv", "Pets, by weight\nExported on Monday,,\n\n" + clean},
      {"sep.csv", "sep=;\n" + replaced(clean, ",", ";")},
      {"empty_column.csv", replaced(clean, "\n", ",\n")},
      {"remarks.csv",
       replaced(replaced(clean, "\n", ",checked\n"), "adopted,checked", "adopted,remarks")},
      {"one_remark.csv",
       replaced(replaced(replaced(clean, "\n", ",\n"), "adopted,", "adopted,remarks"),
                "\n20.5,red,yes,\n7.5", "\n20.5,red,yes,checked\n7.5")},
      {"typed_by_hand.csv", replaced(clean, "\n7.5,gr\u00FCn,no", "\n7.5,GR\u00DCN.,No")},
      {"no_last_line_feed.csv", clean.substr(0, clean.size() - 1)},
      {"header_case.csv", replaced(clean, "adopted", "Adopted ")},
      {"decomposed.csv", replaced(clean, "\u00FCn,yes", "u\u0308n,yes")}};
  for (const auto& [name, text] : variants)
    EXPECT_TRUE(is_like_the_clean_file(samples_in(text, {}, name))) << name;
}

TEST(TableFile, InAnOldEncodingIsRefusedUntilThatIsNamed) {
  const std::string text = replaced(pets_csv(), "\u00FC", "\xFC");
  EXPECT_THAT(error_of([&] { samples_in(text); }),
              AllOf(HasSubstr("pets.csv, row 3"), HasSubstr("data.encoding")));
  EXPECT_TRUE(is_like_the_clean_file(samples_in(text, {.encoding = "windows-1252"})));
}

TEST(TableFile, WithMarksThatMayGroupDigitsIsRefusedUntilAnOptionSettlesIt) {
  const std::string text = "price;adopted\n1,000;yes\n2,000;no\n500;no\n";
  EXPECT_THAT(error_of([&] { samples_in(text); }),
              AllOf(HasSubstr("row 2: the column 'price' holds '1,000'"),
                    HasSubstr("Set data.decimal or data.thousands to ','")));
  EXPECT_EQ(samples_in(text, {.decimal = ","})["x"].argmax().item<int64_t>(), 2);
  EXPECT_EQ(samples_in(text, {.thousands = ","})["x"].argmax().item<int64_t>(), 1);
}

TEST(TableFile, HasAStrayWordNamedByTheRowThatASpreadsheetShows) {
  const std::string text = "Title\n\n" + replaced(pets_csv(), "\n14.5,sky", "\n\nheavy,sky");
  EXPECT_THAT(error_of([&] { samples_in(text); }),
              AllOf(HasSubstr("pets.csv, row 7: the column 'weight' holds 'heavy'"),
                    HasSubstr("data.na_values")));
  const at::Tensor x = samples_in(text, {.na_values = {"heavy"}})["x"];
  EXPECT_EQ(x.size(1), 4);
  EXPECT_EQ(x[2][0].item<float>(), 0);
}

struct BadTable {
  std::string text;
  std::string message;
};

TEST_F(OnTable, BadInputIsRefusedWithItsCauseBeforeARunFolderIsMade) {
  const std::string clean = pets_csv();
  const std::vector<BadTable> cases = {
      {"", "pets.csv: is empty"},
      {"weight,colour,adopted\n", "has no rows of data"},
      {clean.substr(clean.find('\n') + 1), "If that is not the header"},
      {replaced(clean, "adopted", "adoptd"), "Did you mean 'adoptd'?"},
      {replaced(clean, "colour", "weight"), "two columns are named 'weight'"},
      {clean + "1,red,no,more\n", "row 62: has 4 cell(s), and the header has 3"},
      {clean + "1,\"red,no\n2,red,no\n", "row 62: a quote is not closed"},
      {clean + "inf,red,no\n", "row 62: the column 'weight' holds 'inf'"},
      {clean + "Total,,\n", "row 62: the column 'weight' holds 'Total'"},
      {replaced(clean, ".5", "%"), "remove any other symbol"},
      {replaced(clean, "yes", "no"), "holds only 'no'"},
      {"adopted\nyes\nno\nyes\n", "has no column to learn from"},
      {"PK\x03\x04 and so on", "Save the sheet as CSV"}};
  for (const auto& [text, message] : cases) {
    const Result result = fit_on(text);
    EXPECT_EQ(result.status, 2) << message;
    EXPECT_THAT(result.err, HasSubstr(message));
    EXPECT_TRUE(fs::is_empty(root.path())) << message;
  }
}

TEST_F(OnTable, ABadValidationFileIsRefusedBeforeARunFolderIsMade) {
  const fs::path val = inputs.write("val.csv", "weight,colour,adopted\n1,red,yes\n2,red,maybe\n");
  const Result result = fit_on(pets_csv(), {"--data.val", val, "--data.val_fraction=null"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("val.csv, row 3: the class 'maybe'"));
  EXPECT_TRUE(fs::is_empty(root.path()));
}

}  // namespace
}  // namespace fulmen::test
