package dev.pteron.contract;

import static dev.pteron.contract.Checks.assertFails;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import dev.pteron.Client;
import dev.pteron.LlmCallback;
import dev.pteron.LlmGenerationConfig;
import dev.pteron.LlmMessage;
import dev.pteron.LlmModule;
import dev.pteron.LlmModuleConfig;
import dev.pteron.PteronException.Reason;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.junit.After;
import org.junit.Before;
import org.junit.Test;

public class TextTest {
  public static final Path MODELS = Case.FIXTURES.resolveSibling("text_models");

  /** What Transformers generated. */
  public static final class Greedy {
    public final String prompt;
    public final String text;
    final int promptTokens;

    public Greedy(int index) throws IOException {
      String all = Files.readString(MODELS.resolve("greedy.json"));
      JsonObject entry = JsonParser.parseString(all).getAsJsonArray().get(index).getAsJsonObject();
      prompt = entry.get("prompt").getAsString();
      // The server leaves out the broken character at an answer's end.
      text = entry.get("text").getAsString().replaceAll("\uFFFD+$", "");
      promptTokens = entry.getAsJsonArray("prompt_tokens").size();
    }
  }

  private static class Answer implements LlmCallback {
    String text = "";
    JsonObject stats;
    int errorCode;

    @Override
    public void onResult(String result) {
      assertFalse(result.isEmpty());
      text += result;
    }

    @Override
    public void onStats(String json) {
      stats = JsonParser.parseString(json).getAsJsonObject();
    }

    @Override
    public void onError(int errorCode, String message) {
      this.errorCode = errorCode;
    }

    long figure(String key) {
      return stats.get(key).getAsLong();
    }
  }

  private Server server;
  private Client client;
  private LlmModule module;

  @Before
  public void start() throws IOException {
    server = Server.start(MODELS);
    client = server.client();
    module = client.loadLlm("f32");
  }

  @After
  public void stop() {
    client.close();
    server.close();
  }

  private static LlmGenerationConfig.Builder greedy(int tokens) {
    return LlmGenerationConfig.create().echo(false).temperature(0).maxNewTokens(tokens);
  }

  private Answer generate(String prompt, LlmGenerationConfig.Builder config) {
    Answer answer = new Answer();
    module.generate(prompt, config.build(), answer);
    return answer;
  }

  private Answer afresh(String prompt, LlmGenerationConfig.Builder config) {
    module.resetContext();
    return generate(prompt, config);
  }

  @Test
  public void execuTorchsCallsEchoAndEachCountsItsOwnPromptAgainstSeqLen() throws Exception {
    Greedy expected = new Greedy(3);
    try (LlmModule own = new LlmModule(server.url() + "/f32", 0)) {
      own.load();
      Answer answer = new Answer();
      own.generate(expected.prompt, expected.promptTokens + 64, answer);
      assertEquals(expected.prompt + expected.text, answer.text);
      assertEquals(expected.promptTokens, answer.figure("prompt_tokens"));
      assertEquals(64, answer.figure("generated_tokens"));
      assertEquals("context_full", answer.stats.get("finish_reason").getAsString());
      assertTrue(answer.stats.get("decode_token_per_sec").getAsDouble() > 0);

      long before = System.currentTimeMillis() - 600_000;
      for (String key :
          List.of(
              "model_load_start",
              "model_load_end",
              "inference_start",
              "first_token",
              "inference_end")) {
        assertTrue(key, answer.figure(key + "_ms") >= before);
        before = answer.figure(key + "_ms");
      }

      own.generate("A", 3, answer);
      assertEquals(expected.promptTokens + 64 + 3, answer.figure("context_tokens"));
    }
  }

  @Test
  public void aChatGoesThroughTheTemplateAndRemembers() throws Exception {
    Answer first = new Answer();
    List<LlmMessage> opening =
        List.of(LlmMessage.system("Be brief."), LlmMessage.user("Is it raining?"));
    module.chat(opening, greedy(64).echo(true).build(), first);
    assertEquals(new Greedy(8).text, first.text);
    assertEquals("stop_token", first.stats.get("finish_reason").getAsString());

    Answer second = new Answer();
    module.chat(List.of(LlmMessage.user("Why?")), greedy(4).build(), second);
    assertTrue(second.figure("context_tokens") > first.figure("context_tokens") + 4);
  }

  @Test
  public void aPrefillLastsPastARefusalUntilAReset() throws Exception {
    Greedy expected = new Greedy(1);
    module.prefillPrompt("The");
    module.prefillPrompt(" heron");
    Answer refused = new Answer();
    assertFails(
        Reason.PROMPT_TOO_LONG,
        () -> module.generate("~".repeat(400), greedy(1).build(), refused),
        "320");
    assertEquals(0x12, refused.errorCode);

    assertEquals(expected.text, generate("", greedy(64)).text);
    assertNotEquals(expected.text, generate(expected.prompt, greedy(64)).text);
    assertEquals(expected.text, afresh(expected.prompt, greedy(64)).text);
  }

  @Test
  public void eachSettingHasItsEffect() throws Exception {
    Greedy expected = new Greedy(1);
    String prompt = expected.prompt;
    assertEquals(expected.text, afresh(prompt, greedy(64).temperature(2).topK(1)).text);
    assertEquals(expected.text, afresh(prompt, greedy(64).temperature(2).topP(1e-6f)).text);
    String drawn = afresh(prompt, greedy(64).temperature(2).seed(1)).text;
    assertEquals(drawn, afresh(prompt, greedy(64).temperature(2).seed(1)).text);
    assertNotEquals(drawn, afresh(prompt, greedy(64).temperature(2).seed(2)).text);
    assertEquals(
        expected.text.substring(0, expected.text.indexOf("_gS")),
        afresh(prompt, greedy(64).stopStrings("never", "_gS")).text);
    assertEquals(2 + 3, afresh(prompt, greedy(1).numBos(1).numEos(2)).figure("prompt_tokens"));
    assertEquals(1, generate("", greedy(1).numEos(1)).figure("prompt_tokens"));
    assertThrows(IllegalArgumentException.class, () -> greedy(0));
  }

  @Test
  public void aConfigWithNoTemperatureHasTheModules() throws Exception {
    try (LlmModule own = new LlmModule(server.url() + "/f32", 0)) {
      module = own;
      assertEquals(
          "A" + new Greedy(0).text,
          generate("A", LlmGenerationConfig.create().maxNewTokens(64)).text);
    }
  }

  @Test
  public void aModuleNeverHoldsTwoSessions() throws Exception {
    try (Server capped = Server.start(MODELS, "--max-sessions=1");
        LlmModule own = new LlmModule(capped.url() + "/f32", 0)) {
      module = own;
      for (int i = 0; i < 30; i++) {
        own.load();
        assertEquals(2, generate("A", greedy(1)).figure("context_tokens"));
        own.resetContext();
      }
    }
  }

  @Test
  public void theModulesBosOpensEachContextOnce() {
    String url = server.url() + "/f32";
    try (LlmModule own =
        new LlmModule(LlmModuleConfig.create().modulePath(url).numBos(1).build())) {
      module = own;
      assertEquals(2, generate("A", greedy(1)).figure("prompt_tokens"));
      assertEquals(1, generate("A", greedy(1)).figure("prompt_tokens"));
      assertEquals(2, afresh("A", greedy(1)).figure("prompt_tokens"));
    }
  }

  @Test
  public void afterAStopTheContextHoldsJustWhatWasGenerated() throws Exception {
    module.stop();
    Answer stopped =
        new Answer() {
          @Override
          public void onResult(String result) {
            module.stop();
            assertThrows(IllegalStateException.class, module::resetContext);
          }
        };
    Greedy expected = new Greedy(1);
    module.generate(expected.prompt, greedy(40).build(), stopped);
    Answer rest = generate("", greedy(64 - (int) stopped.figure("generated_tokens")));
    assertEquals(expected.promptTokens + 64, rest.figure("context_tokens"));
    assertTrue(
        rest.text,
        rest.text.endsWith(expected.text.substring(expected.text.lastIndexOf(" Theait"))));
  }

  @Test
  public void aTurnThatIsGivenUpOrARestartLosesTheContextUntilAReset() throws Exception {
    LlmGenerationConfig config = greedy(64).build();
    LlmCallback throwing =
        result -> {
          throw new ArithmeticException();
        };
    assertThrows(ArithmeticException.class, () -> module.generate("A", config, throwing));
    assertLostUntilReset();

    assertFails(
        Reason.CANCELLED,
        () -> module.generate("A", config, result -> Thread.currentThread().interrupt()));
    assertTrue(Thread.interrupted());
    assertLostUntilReset();

    server.kill();
    server.startAgain();
    assertLostUntilReset();
  }

  private void assertLostUntilReset() throws IOException {
    assertFails(Reason.SESSION_LOST, () -> generate("A", greedy(1)));
    assertFails(Reason.SESSION_LOST, () -> module.prefillPrompt("A"));
    assertEquals(new Greedy(0).text, afresh("A", greedy(64)).text);
  }

  @Test
  public void aLoadedModuleHasNothingToLoseAndAClosedOneEndsItsCall() throws Exception {
    server.kill();
    server.startAgain();
    assertFails(
        Reason.CANCELLED,
        () -> module.generate("A", greedy(64).build(), result -> module.close()),
        "closed");
    assertThrows(IllegalStateException.class, module::load);
    module.stop();
    module.resetNative();
  }

  @Test
  public void whatIsNoLanguageModelIsRefusedAtLoad() throws Exception {
    assertFails(Reason.MODEL_NOT_FOUND, () -> client.loadLlm("absent"));
    try (Server other = Server.start(Case.FIXTURES);
        LlmModule add = new LlmModule(other.url() + "/add", 0)) {
      assertFails(Reason.NOT_A_TEXT_MODEL, add::load, "add");
    }
  }
}
