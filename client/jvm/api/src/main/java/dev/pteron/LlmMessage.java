package dev.pteron;

import static java.util.Objects.requireNonNull;

/** One message of a chat. See {@link LlmModule#chat}. */
public final class LlmMessage {
  private final String role;
  private final String content;

  /** Makes a message in any role that the model's chat template knows. */
  public LlmMessage(String role, String content) {
    this.role = requireNonNull(role);
    this.content = requireNonNull(content);
  }

  /** Makes instructions for the whole chat. */
  public static LlmMessage system(String content) {
    return new LlmMessage("system", content);
  }

  /** Makes what the model is to answer. */
  public static LlmMessage user(String content) {
    return new LlmMessage("user", content);
  }

  /** Makes an earlier answer. */
  public static LlmMessage assistant(String content) {
    return new LlmMessage("assistant", content);
  }

  /** Returns who said it, such as {@code user}. */
  public String getRole() {
    return role;
  }

  /** Returns what was said. */
  public String getContent() {
    return content;
  }
}
