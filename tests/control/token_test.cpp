// The HMAC and the handshake, without sockets. ways_test.cpp has whole joins with tokens.
#include <gtest/gtest.h>

#include <string>

extern "C" {
#include "control/handshake.h"
}

namespace {

std::string hmac(const std::string &key, const std::string &data) {
    const digest result = hmac_sha256(key.data(), key.size(), data.data(), data.size());
    return {std::begin(result.bytes), std::end(result.bytes)};
}

std::string hex(const std::string &bytes) {
    std::string text;
    for (const unsigned char byte : bytes)
        text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return text;
}

TEST(Hmac, GivesTheVectorsOfRfc4231) {
    EXPECT_EQ(hex(hmac(std::string(20, '\x0b'), "Hi There")),
              "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
    EXPECT_EQ(hex(hmac("Jefe", "what do ya want for nothing?")),
              "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
    EXPECT_EQ(hex(hmac(std::string(20, '\xaa'), std::string(50, '\xdd'))),
              "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe");
    EXPECT_EQ(hex(hmac(std::string(131, '\xaa'),
                       "Test Using Larger Than Block-Size Key - Hash Key First")),
              "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

// In Python, from chain = b"": chain = hmac.digest(b"k" * key, chain + b"d" * data, "sha256")
TEST(Hmac, AgreesWithPythonAroundEveryBlockBoundary) {
    std::string chain;
    for (int key = 0; key <= 130; key++) {
        for (int data = 0; data <= 130; data++)
            chain = hmac(std::string(key, 'k'), chain.append(data, 'd'));
    }
    EXPECT_EQ(hex(chain), "8e5f4c20eb2d13157ed595c2e452373d39b8d0be608baf127d5571be3e72cfd8");
}

// Passes messages between the two sides, which a test may change or swap on the way.
struct Conversation {
    handshake caller{}, listener{};
    wire_message hello{}, challenge{}, proof{}, answer{};

    explicit Conversation(int rank = 1) {
        greeting from{};
        from.rank = rank;
        from.job = 7;
        wire_write_greeting(&hello, &from);
        handshake_call(&caller, "secret", 7, &hello);
        handshake_listen(&listener, "secret", 7);
        EXPECT_EQ(give(listener, hello, challenge), 0);
        EXPECT_EQ(give(caller, challenge, proof), 0);
    }

    static int give(handshake &to, wire_message message, wire_message &reply) {
        return handshake_take(&to, &message, &reply);
    }
};

std::string text_of(const wire_message &message) {
    return {message.bytes, message.bytes + message.length};
}

TEST(Handshake, ReleasesTheGreetingOnlyAfterTheProofAndNeverShowsTheToken) {
    Conversation talk;
    wire_message released = talk.proof, none;
    ASSERT_EQ(handshake_take(&talk.listener, &released, &talk.answer), 0);
    EXPECT_EQ(text_of(released), text_of(talk.hello));
    EXPECT_EQ(Conversation::give(talk.caller, talk.answer, none), 0);
    EXPECT_EQ(talk.caller.state, HANDSHAKE_DONE);
    for (const wire_message &sent : {talk.hello, talk.challenge, talk.proof, talk.answer}) {
        EXPECT_EQ(text_of(sent).find("secret"), std::string::npos);
    }
}

TEST(Handshake, AProofIsGoodOnceAndForOneSide) {
    Conversation first, second;
    wire_message reply;
    EXPECT_EQ(Conversation::give(second.listener, first.proof, reply), HANDSHAKE_WRONG_TOKEN);
    EXPECT_EQ(wire_kind_of(&reply), WIRE_DENIAL);
    ASSERT_EQ(Conversation::give(first.listener, first.proof, first.answer), 0);
    EXPECT_EQ(Conversation::give(second.caller, first.answer, reply), HANDSHAKE_WRONG_TOKEN);
    EXPECT_EQ(Conversation::give(first.caller, first.proof, reply), HANDSHAKE_WRONG_TOKEN);
}

TEST(Handshake, AProofIsForOneGreeting) {
    Conversation honest(1), altered(2);
    wire_message reply;
    handshake_call(&honest.caller, "secret", 7, &honest.hello);
    ASSERT_EQ(Conversation::give(honest.caller, altered.challenge, honest.proof), 0);
    EXPECT_EQ(Conversation::give(altered.listener, honest.proof, reply), HANDSHAKE_WRONG_TOKEN);
}

TEST(Handshake, EveryBitOfAProofCounts) {
    const Conversation talk;
    for (size_t bit = 0; bit < 8 * talk.proof.length; bit++) {
        Conversation copy = talk;
        copy.proof.bytes[bit / 8] ^= 1 << bit % 8;
        EXPECT_NE(Conversation::give(copy.listener, copy.proof, copy.answer), 0) << bit;
    }
}

} // namespace
