"""The OpenAI API over HTTP. Its public interface is `ascend-llm serve`."""
