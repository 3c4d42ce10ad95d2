// What a table's rows and columns are taken for. tests/python/test_tables.py has Parquet's types.
#include <fulmen/data/tables/table_data.h>

#include <functional>

#include "support/tables.h"

namespace fulmen::test {
namespace {

using std::to_string;
using RowMaker = std::function<std::string(int)>;

std::string rows_of(const std::string& header, int count, const RowMaker& row) {
  std::string text = header.empty() ? "" : header + "\n";
  for (int index = 0; index < count; ++index) text += row(index) + "\n";
  return text;
}

// Beside a column of the test's own, one of numbers and the target.
std::string with_column(const std::string& name, const RowMaker& cell) {
  return rows_of(name + ",n,y", 60, [&](int row) {
    return cell(row) + "," + to_string(row % 7) + (row % 2 == 0 ? ",a" : ",b");
  });
}

std::string with_target(int count, const RowMaker& cell) {
  return rows_of("n,y", count, [&](int row) { return to_string(row % 7) + "," + cell(row); });
}

class ColumnTypes : public testing::Test {
 protected:
  struct Reading {
    DataInfo info;
    at::Tensor x;
    at::Tensor y;
    std::string said;
  };

  Reading read(const std::string& text, TableDataOptions options = {}) const {
    options.path = folder.write("table.txt", text);
    if (options.target.empty()) options.target = "y";
    options.split.val_fraction = 0;
    options.loader.shuffle = false;
    TableData data(options);
    Reading reading;
    reading.said = stderr_of([&] { reading.info = data.data_info(); });
    reading.x = all_of(data.train_dataloader(), "x");
    reading.y = all_of(data.train_dataloader(), "y");
    return reading;
  }
  int64_t inputs_of(const std::string& text, const TableDataOptions& options = {}) const {
    return read(text, options).x.size(1);
  }
  std::vector<std::string> classes_of(const std::string& text,
                                      const TargetOptions& labels = {}) const {
    return read(text, {.labels = labels}).info.classes;
  }
  std::string refusal_of(const std::string& text, const TableDataOptions& options = {}) const {
    return error_of([&] { read(text, options); });
  }

  TempDir folder;
};

std::string in_order(int row) { return to_string(100 + row); }
std::string shuffled(int row) { return to_string(row * 7 % 60); }

TEST_F(ColumnTypes, NumbersThatNameTheRowsAreLeftOutAndTheUserIsTold) {
  for (const std::string name : {"Id", "user_id", "PassengerId", "index", "rownames", ""}) {
    for (const RowMaker& cell : {RowMaker(in_order), RowMaker(shuffled)}) {
      const Reading reading = read(with_column(name, cell));
      EXPECT_EQ(reading.x.size(1), 1) << name;
      EXPECT_THAT(reading.said, HasSubstr("Left out: '" + name));
    }
  }
  EXPECT_EQ(inputs_of(with_column("Id", in_order), {.numeric = {"Id"}}), 2);
  for (const std::string name : {"LIPID", "valid", "index"})
    EXPECT_EQ(inputs_of(with_column(name, [](int row) { return to_string(row % 9); })), 2) << name;
}

TEST_F(ColumnTypes, NumbersThatMayOrMayNotBeFeaturesAreRefusedUntilAnOptionSaysWhich) {
  for (const int stride : {1, 7}) {
    const std::string sorted = rows_of("case,n,y", 60, [&](int row) {
      const int number = row * stride % 60;
      return to_string(number) + "," + to_string(row % 7) + (number < 30 ? ",a" : ",b");
    });
    EXPECT_THAT(refusal_of(sorted), AllOf(HasSubstr("'case' counts the rows"),
                                          HasSubstr("data.drop"), HasSubstr("data.numeric")));
    EXPECT_EQ(inputs_of(sorted, {.numeric = {"case"}}), 2);
    EXPECT_EQ(inputs_of(replaced(sorted, "case", "year")), 2);
  }
  EXPECT_EQ(inputs_of(with_column("case", in_order)), 2);
  const std::string shops = with_column("shop_id", [](int row) { return to_string(row % 4); });
  EXPECT_THAT(refusal_of(shops), HasSubstr("data.categorical"));
  EXPECT_EQ(inputs_of(shops, {.categorical = {"shop_id"}}), 5);
}

TEST_F(ColumnTypes, AmountsWrittenAsTextAreNeitherDroppedNorEncodedOneHot) {
  for (const auto& [before, after] : std::vector<std::pair<std::string, std::string>>{
           {"", ".1 mm"}, {"", "kg"}, {"", " m2"}, {"EUR ", ".50"}}) {
    for (const int values : {15, 60}) {
      const auto cell = [&](int row) { return before + to_string(row % values) + after; };
      EXPECT_THAT(refusal_of(with_column("size", cell)), HasSubstr("'size' holds numbers as text"));
    }
  }
  const std::string tags = with_column("tag", [](int row) { return "pet " + to_string(row); });
  EXPECT_EQ(inputs_of(tags), 1);
  EXPECT_THAT(refusal_of(tags, {.features = {"tag", "n"}}), HasSubstr("data.categorical"));
  EXPECT_THAT(refusal_of(with_target(90, [](int row) { return to_string(row % 15) + " mm"; })),
              HasSubstr("data.task"));
}

TEST_F(ColumnTypes, AFewNumbersBesideABoundAreCategories) {
  const auto up_to = [](int most) {
    return with_column("children", [most](int row) {
      return row % 20 < most ? to_string(row % 20) : to_string(most) + "+";
    });
  };
  EXPECT_EQ(inputs_of(up_to(3)), 5);
  EXPECT_THAT(refusal_of(up_to(18)), HasSubstr("'children' holds numbers as text"));
}

TEST_F(ColumnTypes, DatesVersionsAndPhoneNumbersAreText) {
  for (const auto& [before, after] : std::vector<std::pair<std::string, std::string>>{
           {"1", ".03.2024"}, {"1.2.", ""}, {"+49 151 49586", ""}, {"10.0.0.", ""}}) {
    const auto cell = [&](int row) { return before + to_string(row % 4) + after; };
    EXPECT_EQ(inputs_of(with_column("c", cell)), 5) << cell(0);
  }
  for (const std::string end : {",234,567.5", ".234.567", " 234", ",23,456", " %"}) {
    const auto cell = [&](int row) { return '"' + to_string(1 + row % 4) + end + '"'; };
    EXPECT_THAT(refusal_of(with_column("c", cell)), HasSubstr("which is no number")) << end;
  }
}

TEST_F(ColumnTypes, NoneIsAValueAmongWordsAndMissingAmongNumbers) {
  const auto pain = [](int row) { return std::array{"None", "Mild", "Severe"}.at(row % 3); };
  const Reading reading = read(with_target(60, pain));
  EXPECT_THAT(reading.info.classes, ElementsAre("Mild", "None", "Severe"));
  EXPECT_EQ(reading.y.eq(1).sum().item<int>(), 20);
  const auto veneer = [](int row) { return std::array{"None", "Stone", ""}.at(row % 3); };
  EXPECT_EQ(inputs_of(with_column("c", veneer)), 4);
  const auto numbers = [](const std::string& gap) {
    return with_column("c", [&](int row) { return row % 3 == 0 ? gap : to_string(row % 5); });
  };
  EXPECT_TRUE(read(numbers("None")).x.equal(read(numbers("")).x));
}

TEST_F(ColumnTypes, NaAmongCodesLikeItIsRefusedUntilAnOptionSaysWhatItIs) {
  const std::string text = with_target(60, [](int row) {
    return row < 3 ? "NA" : row % 2 == 0 ? "EU" : "AS";
  });
  EXPECT_THAT(refusal_of(text), HasSubstr("data.keep_default_na"));
  EXPECT_EQ(read(text, {.format = {.keep_default_na = false}}).y.size(0), 60);
  EXPECT_EQ(read(text, {.format = {.na_values = {"NA"}}}).y.size(0), 57);
}

TEST_F(ColumnTypes, SpellingsOfOneValueAreMerged) {
  const auto cell = [](int row) {
    if (row < 3) return std::array{"GR\u00DCN TEE", "gr\u00FCn\u00A0 tee", "Stra\u00DFe."}.at(row);
    return row % 2 == 0 ? "gr\u00FCn tee" : "strasse";
  };
  const Reading reading = read(with_target(60, cell));
  EXPECT_THAT(reading.info.classes, ElementsAre("gr\u00FCn tee", "strasse"));
  EXPECT_TRUE(reading.y.slice(0, 0, 3).equal(at::tensor({0, 0, 1}, at::kLong)));
  EXPECT_EQ(inputs_of(with_column("c", cell)), 3);
}

TEST_F(ColumnTypes, CodesThatDifferInCaseAloneAreNotMerged) {
  const auto genotype = [](int row) { return std::array{"AA", "Aa", "aa"}.at(row % 3); };
  EXPECT_EQ(inputs_of(with_column("c", genotype)), 4);
  EXPECT_THAT(refusal_of(with_target(60, genotype)), HasSubstr("data.classes"));
  EXPECT_EQ(read(with_target(60, genotype), {.labels = {.classes = {"AA", "Aa", "aa"}}})
                .y.sum()
                .item<int>(),
            60);
}

TEST_F(ColumnTypes, AClassThatSeemsToBeASlipIsRefusedByItsRow) {
  for (const std::string slip : {"yess", "maybe", "?", "y"}) {
    const std::string text = with_target(60, [&](int row) {
      return row == 9 ? slip : row % 2 == 0 ? "yes" : "no";
    });
    EXPECT_THAT(refusal_of(text),
                AllOf(HasSubstr("row 11: the class '" + slip), HasSubstr("data.classes")));
    EXPECT_EQ(classes_of(text, {.classes = {"no", "yes", slip}}).size(), 3);
  }
}

TEST_F(ColumnTypes, WholeNumbersAreClassesOrAmountsOnlyWhereThatIsClear) {
  const Reading two = read(with_target(60, [](int row) { return row % 3 == 0 ? "-1" : "1.0"; }));
  EXPECT_THAT(two.info.classes, ElementsAre("-1", "1"));
  EXPECT_EQ(two.y.sum().item<int>(), 40);
  EXPECT_EQ(classes_of(with_target(120, [](int row) { return to_string(row % 10); })).size(), 10);
  EXPECT_TRUE(
      read(with_target(120, [](int row) { return to_string(25 + row % 90); })).info.is_regression);

  const std::string months = with_target(120, [](int row) { return to_string(1 + row % 12); });
  const std::string visits =
      with_target(120, [](int row) { return to_string(row < 6 ? row : row % 2); });
  for (const std::string& text : {months, visits}) {
    EXPECT_THAT(refusal_of(text), HasSubstr("Set data.task"));
    EXPECT_THAT(classes_of(text, {.task = "regression"}), testing::IsEmpty());
  }
  EXPECT_EQ(classes_of(months, {.task = "classification"}).back(), "12");
  EXPECT_THAT(
      refusal_of(months, {.labels = {.task = "regression", .class_weights = ClassWeights{true}}}),
      HasSubstr("data.class_weights"));
}

TEST_F(ColumnTypes, ARealTargetIsStandardizedUnlessThatIsTurnedOff) {
  const std::string text = with_target(60, [](int row) { return to_string(500 + row) + ".5"; });
  const Reading reading = read(text);
  EXPECT_DOUBLE_EQ(reading.info.target_mean, 530);
  EXPECT_NEAR(reading.y.std(false).item<double>(), 1, 1e-6);
  EXPECT_EQ(read(text, {.labels = {.standardize_target = false}}).y[0].item<float>(), 500.5);
}

TEST_F(ColumnTypes, ThePositiveClassIsYesOrElseTheRareOne) {
  const auto positive = [&](const std::string& rare, const std::string& common,
                            const TargetOptions& labels = {}) {
    const DataInfo info =
        read(with_target(60, [&](int row) { return row % 5 == 0 ? rare : common; }),
             {.labels = labels})
            .info;
    return info.classes.at(info.positive_class);
  };
  EXPECT_EQ(positive("fraud", "ok"), "fraud");
  EXPECT_EQ(positive("spam", "ham"), "spam");
  EXPECT_EQ(positive("no", "Yes"), "Yes");
  EXPECT_EQ(positive("0", "1"), "1");
  EXPECT_EQ(positive("fraud", "ok", {.classes = {"fraud", "ok"}}), "ok");
}

TEST_F(ColumnTypes, ARowOfTotalsIsRefusedUntilAnOptionSaysWhatItIs) {
  const std::string clean = rows_of("shop,area,y", 40, [](int row) {
    return "s" + to_string(row % 4) + "," + to_string(row % 5) + "," + to_string(row % 2) + ".5";
  });
  for (const std::string end : {"Total,80,40\n", ",80,40\n", "All,80,40.01\n", "Average,2,1\n",
                                "TOTAL:,80,40\nMean,2,1\n"}) {
    EXPECT_THAT(refusal_of(clean + end), AllOf(HasSubstr("row 42"), HasSubstr("data.totals")));
    EXPECT_TRUE(read(clean + end, {.format = {.totals = "drop"}}).x.equal(read(clean).x)) << end;
    EXPECT_GT(read(clean + end, {.format = {.totals = "keep"}}).x.size(0), 40);
  }
  EXPECT_EQ(read(clean + "s1,900,70\n").x.size(0), 41);
}

TEST_F(ColumnTypes, ARowThatHoldsTheTargetsNameIsNotTakenForTheHeader) {
  const RowMaker row = [](int index) {
    return std::string(index % 3 == 0 ? "long" : "short") + (index % 2 == 0 ? ",spam," : ",ham,") +
           (index == 40 ? "checked" : "");
  };
  EXPECT_THAT(read(rows_of("size,spam,", 120, row), {.target = "spam"}).x.sizes(),
              ElementsAre(120, 2));
  EXPECT_THAT(refusal_of(rows_of("size,label,", 120, row), {.target = "spam"}),
              HasSubstr("needs the column 'spam'"));
}

TEST_F(ColumnTypes, StrayQuotesDoNotSwallowRows) {
  for (const std::string mark : {"\t", ","}) {
    const std::string text = rows_of("y" + mark + "text", 40, [&](int row) {
      return "ab"[row % 2] + mark + (row == 10 ? "\"red" : row == 13 ? "blue\"" : "red");
    });
    EXPECT_THAT(refusal_of(text), AllOf(HasSubstr("row 12"), HasSubstr("data.quoting")));
    EXPECT_EQ(read(text, {.format = {.quoting = false}}).x.size(0), 40);
    EXPECT_EQ(read(text, {.format = {.quoting = true}}).x.size(0), 37);
  }
  EXPECT_EQ(read("y,text\na,\"Hello\nthere, you\"\nb,Bye\n").x.size(0), 2);
}

TEST_F(ColumnTypes, JsonKeysMayFirstComeInAnyRow) {
  const Reading reading = read(rows_of("", 5000,
                                       [](int row) {
                                         return R"({"n": )" + to_string(row % 7) + R"(, "y": )" +
                                                to_string(row % 2) +
                                                (row == 4500   ? R"(, "late": 3})"
                                                 : row == 4999 ? R"(, "late": 5})"
                                                               : "}");
                                       }),
                               {.features = {"n", "late"}, .standardize = false});
  EXPECT_THAT(reading.x.sizes(), ElementsAre(5000, 2));
  EXPECT_EQ(reading.x[4500][1].item<float>(), 3);
  EXPECT_EQ(inputs_of(read_text(folder / "table.txt")), 2);
}

TEST_F(ColumnTypes, PythonsNanInJsonIsAMissingValue) {
  const auto read_with = [&](const std::string& missing) {
    return read(rows_of("", 60, [&](int row) {
      return R"({"y": ")" + std::string(row % 2 == 0 ? R"(\"NaN)" : R"(NaN\\)") + R"(", "n": )" +
             (row == 3 ? missing : to_string(row % 7) + ".5") + "}";
    }));
  };
  const Reading reading = read_with("NaN");
  EXPECT_THAT(reading.info.classes, ElementsAre("\"NaN", "NaN\\"));
  EXPECT_TRUE(reading.x.equal(read_with("null").x));
}

TEST_F(ColumnTypes, JsonTextStaysText) {
  const auto records = [](const RowMaker& cell) {
    return rows_of("", 60, [&](int row) {
      return R"({"c": )" + cell(row) + R"(, "y": ")" + std::array{"NA", "1", "01"}.at(row % 3) +
             "\"}";
    });
  };
  const Reading codes = read(records(
      [](int row) { return std::array{R"("1")", R"("01")", R"("null")", "null"}.at(row % 4); }));
  EXPECT_THAT(codes.info.classes, ElementsAre("01", "1", "NA"));
  EXPECT_THAT(codes.x.sizes(), ElementsAre(60, 4));

  const auto number = [](int row) { return to_string(row % 30) + ".5"; };
  const at::Tensor plain = read(records(number)).x;
  const std::string quoted = records([&](int row) { return '"' + number(row) + '"'; });
  EXPECT_THAT(refusal_of(quoted), HasSubstr("data.numeric"));
  EXPECT_TRUE(read(quoted, {.numeric = {"c"}}).x.equal(plain));
  EXPECT_TRUE(read(replaced(records(number), " 7.5", R"( "7.5")")).x.equal(plain));
}

TEST_F(ColumnTypes, AFileWithNoneOfAColumnsCategoriesIsRefusedUntilThatIsAllowed) {
  const std::string text =
      with_column("sex", [](int row) { return row % 3 == 0 ? "male" : "female"; });
  TableDataOptions options{
      .path = folder.write("train.csv", text),
      .target = "y",
      .split = {.predict =
                    folder.write("new.csv", replaced(replaced(text, "female", "F"), "male", "M"))}};
  EXPECT_THAT(error_of([&] { TableData(options).predict_dataloader(); }),
              AllOf(HasSubstr("new.csv, row 2"), HasSubstr("data.allow_unseen")));
  options.allow_unseen = true;
  EXPECT_EQ(all_of(TableData(options).predict_dataloader(), "x").slice(1, 0, 2).sum().item<int>(),
            0);
}

// It split by position, so one row more or less would move the others to the wrong side.
TEST_F(ColumnTypes, AnotherFileMayHaveBitsForTruthsButNoEmptyColumn) {
  const std::string twice_saved = rows_of(",Unnamed: 0,flag,n,y", 20, [](int row) {
    return to_string(row) + "," + to_string(row) + (row % 2 == 0 ? ",False," : ",True,") +
           to_string(row % 7) + ".5," + (row % 3 == 0 ? "a" : "b");
  });
  const auto inputs_for = [&](const std::string& row) {
    TableData data(
        {.path = folder.write("train.csv", twice_saved),
         .target = "y",
         .split = {.predict = folder.write(
                       "new.csv", rows_of("flag,n", 12, [&](int /*row*/) { return row; }))}});
    return all_of(data.predict_dataloader(), "x");
  };
  EXPECT_EQ(inputs_for("True,2").size(1), 3);
  EXPECT_TRUE(inputs_for("1,2").equal(inputs_for("True,2")));
  EXPECT_THAT(error_of<InputError>([&] { inputs_for("True,"); }),
              HasSubstr("'n' has no value in any row"));
}

TEST_F(ColumnTypes, AreReadForACheckpointOfTheFirstReleaseAsThatReadThem) {
  State state;
  for (const auto& [name, text] :
       std::map<std::string, std::string>{{"features.columns", R"(["Id","c"])"},
                                          {"features.categories.1", R"(["Red","none","red",""])"},
                                          {"target.classes", R"(["Yes","none","yes"])"},
                                          {"options.target", "y"},
                                          {"options.task", "auto"},
                                          {"options.classes", "[]"},
                                          {"options.features", "[]"},
                                          {"options.drop", "[]"},
                                          {"options.categorical", "[]"},
                                          {"options.standardize", "true"},
                                          {"options.standardize_target", "false"}})
    state.set_text(name, text);
  state.set_tensor("features.mean", at::zeros({2}, at::kDouble));
  state.set_tensor("features.std", at::ones({2}, at::kDouble));
  state.set_number("target.mean", 0);
  state.set_number("target.std", 1);
  state.set_integer("split_seed", 1);
  TableData data({.path = folder.write("old.csv",
                                       "Id,c,y\n1,Red,Yes\n2,None,yes\n3,red,None\n,,\n"
                                       "4,none,none\n10,red,yes\n"),
                  .target = "y",
                  .split = {.val_fraction = 0},
                  .loader = {.batch_size = 9}});
  data.load_state_dict(state);
  const at::Tensor x = all_of(data.train_dataloader(), "x");
  EXPECT_TRUE(x.select(1, 0).equal(at::tensor({1.F, 2.F, 4.F, 10.F})));
  EXPECT_TRUE(x.slice(1, 1).argmax(1).equal(at::tensor({0, 3, 1, 2}, at::kLong)));
  EXPECT_TRUE(all_of(data.train_dataloader(), "y").equal(at::tensor({0, 2, 1, 2}, at::kLong)));
}

}  // namespace
}  // namespace fulmen::test
