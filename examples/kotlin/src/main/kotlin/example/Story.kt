// Has a language model continue a text, as an Android app would. Serve one, and then:
//
//     mvn -q compile exec:java -Dexec.mainClass=example.StoryKt \
//         -Dexec.args="http://127.0.0.1:8001/smollm2 'The heron'"

package example

import dev.pteron.LlmGenerationConfig
import dev.pteron.LlmModule

/** ExecuTorch's own calls. Only the first line differs. */
fun continueStory(
    url: String,
    prompt: String,
    show: (String) -> Unit,
) {
    val module = LlmModule(url, 0f)
    val config = LlmGenerationConfig.create().maxNewTokens(64)
    module.generate(prompt, config.build()) { piece -> show(piece) }
    module.close()
}

fun main(args: Array<String>) = continueStory(args[0], args[1], ::print)
