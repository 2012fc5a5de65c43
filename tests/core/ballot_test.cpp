// How the leader of an election chooses the survivors.
#include <gtest/gtest.h>

#include "core/ballots.h"

namespace {

TEST(Ballot, AllWhoReportedAreChosenAndTheFirstWithMostProgressIsFurthest) {
    const test_report reports[] = {{false}, {true, 4}, {true, 9}, {true, 9}};
    const test_choice choice = choose_from(reports, 4);
    EXPECT_EQ(choice.members, 0b1110U);
    EXPECT_EQ(choice.furthest, 2);
}

TEST(Ballot, TheRankThatMostCannotReachIsLeftOutWhateverItsProgress) {
    const test_report reports[] = {{true, 9}, {true, 1, 0b1}, {true, 2, 0b1}, {true, 1}};
    const test_choice choice = choose_from(reports, 4);
    EXPECT_EQ(choice.members, 0b1110U);
    EXPECT_EQ(choice.furthest, 2);
}

TEST(Ballot, OfTheTwoEndsOfACutLinkOneStays) {
    const test_report reports[] = {
        {true}, {true, 0, 0b100}, {true, 0, 0b10}, {true, 0, 0b10000}, {false}};
    EXPECT_EQ(choose_from(reports, 5).members, 0b1011U);
}

TEST(Ballot, TheMembersThatWereAcceptedLastStand) {
    const test_report reports[] = {
        {true, 5, 0, 1, 0b1111}, {true, 0, 0, 3, 0b0111}, {true, 9}, {true, 9}};
    EXPECT_EQ(choose_from(reports, 4).members, 0b0111U);
}

} // namespace
