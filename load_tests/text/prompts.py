"""Requests of the kinds that an assistant gets. A language model wrote them for this benchmark."""

CHATS = [
    "My parcel says delivered, but it is not here. What should I do?",
    "Why do we have leap years?",
    "Write an SQL query that lists each customer with the total of their orders, largest first.",
    "Suggest a vegetarian dinner for six that I can cook in under an hour.",
    "I have a job interview at a bank tomorrow. How should I answer when they ask about my weaknesses?",
    "Write a message to my landlord asking for the kitchen tap to be repaired.",
    "Write a poem about the first snow in a city.",
    "A jacket costs 80 euros after a discount of 20%. What was its price before? Explain.",
]

_LETTER = (
    "Dear Ms Okafor, thank you for calling us on Tuesday about the boiler in your flat. Our enginer visited on "
    "Wednesday morning and found that the pressure valve had failed. He has ordered a new part, which should arive "
    "within five working days. Until then the heating will work, but the hot water may be slow to come. We will ring "
    "you to agree a time for the repair, and there will be no charge, since the boiler is still under warranty. If "
    "the pressure falls below one bar, please switch the boiler off and call our emergency line at once."
)
_FUNCTION = '''def total_due(items, tax_rate, discount=0):
    """Add up an order."""
    subtotal = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("A quantity cannot be negative")
        subtotal += item["price"] * item["quantity"]
    if discount > subtotal:
        discount = subtotal
    taxed = (subtotal - discount) * (1 + tax_rate)
    return round(taxed, 2)'''

# Their replies mostly copy them.
EDITS = [
    f"Correct the spelling in this letter, and change nothing else:\n\n{_LETTER}",
    f"Rename the variable subtotal to net in this function. Reply with the code only.\n\n{_FUNCTION}",
]
