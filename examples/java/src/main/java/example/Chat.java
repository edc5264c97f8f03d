package example;

import dev.pteron.Client;
import dev.pteron.LlmGenerationConfig;
import dev.pteron.LlmMessage;
import dev.pteron.LlmModule;
import java.util.List;

/** Has a language model answer questions in one chat. Usage: {@code Chat URL MODEL QUESTION...} */
public final class Chat {
  private Chat() {}

  public static void main(String[] args) {
    try (Client client = Client.builder(args[0]).build()) {
      ask(client, args[1], List.of(args).subList(2, args.length));
    }
  }

  private static void ask(Client client, String model, List<String> questions) {
    LlmGenerationConfig config =
        LlmGenerationConfig.create().temperature(0).maxNewTokens(64).build();
    try (LlmModule module = client.loadLlm(model)) {
      for (String question : questions) {
        module.chat(List.of(LlmMessage.user(question)), config, System.out::print);
        System.out.println();
      }
    }
  }
}
